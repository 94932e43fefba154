#!/usr/bin/env bash
# The long sweeps: all of OpInfo under both emitters, 8,000 random programs, and more property cases.
# Outcomes go to the file RESULTS (default: sweep-results.jsonl), and a second run resumes from it.
# Arguments go to pytest, as in `ci/sweep.sh -k "operator and default"`.
cd "$(dirname "$0")/.." || exit
export OPERATOR_CASES=all PROGRAM_CASES="${PROGRAM_CASES:-5000}" PROPERTY_CASES="${PROPERTY_CASES:-100}"
export EDGE_PROGRAM_CASES="${EDGE_PROGRAM_CASES:-334}"
exec ci/test.sh --results="${RESULTS:-sweep-results.jsonl}" \
    test/integration/test_{operators,programs,edge_programs,reductions,scans,matmul}.py "$@"
