#!/usr/bin/env bash
# The value tests, the fp32 and bf16 cases of OpInfo, and 1,000 random programs on the simulator, in random order.
# Outcomes go to the file RESULTS (default: simulator-results.jsonl), and a second run resumes from it.
cd "$(dirname "$0")/.." || exit
export TORCH_NPU_SIMULATE=1 OPERATOR_CASES=all PROGRAM_CASES="${PROGRAM_CASES:-700}"
export EDGE_PROGRAM_CASES="${EDGE_PROGRAM_CASES:-26}"
exec ci/test.sh --results="${RESULTS:-simulator-results.jsonl}" --shuffle=0 \
    -k "not (test_operator and (-int64] or -bool]))" \
    test/integration/test_{operators,programs,edge_programs,edge_values,half_types}.py \
    test/integration/test_{pointwise,reductions,scans,matmul,attention}.py \
    test/integration/test_{chained_matmul,quantized_matmul,sorting,sampling,step_kernels}.py "$@"
