"""The operators that may fall back to eager in each OpInfo case, stored in operator_fallbacks.txt.

A case that the file does not list is unchecked. To update the listed cases or add others, run
test_operators.py with `--update-fallbacks`, or pass the results file of ci/sweep.sh to this script.
"""

import argparse
import json
import re
from collections import defaultdict
from importlib import metadata
from pathlib import Path

LIST_PATH = Path(__file__).with_suffix(".txt")
CHIP_NAME = "Ascend910B3"  # the emulator's default
_TEST_ID = re.compile(r"::test_operator\[(\w+)-(.+)-(\w+)\]$")  # emitter, OpInfo name, dtype


def build_header():
    """Return the file's first line. It names the torch release, whose decompositions decide what falls back."""
    release = ".".join(metadata.version("torch").split(".")[:2])
    return f"# torch {release}, emulated {CHIP_NAME}. Columns: OpInfo name, emitters, dtypes, allowed fallbacks."


def read_allowed_fallbacks(path=LIST_PATH):
    """Return the operator names by (OpInfo name, emitter, dtype). A file for another torch release gives no cases."""
    header, *lines = path.read_text().splitlines() if path.exists() else [""]
    if header != build_header():
        return {}
    return {
        (name, emitter, dtype): set(operators)
        for name, emitters, dtypes, *operators in map(str.split, lines)
        for emitter in emitters.split(",")
        for dtype in dtypes.split(",")
    }


def write_allowed_fallbacks(allowed, path=LIST_PATH):
    """Write one line for all dtypes and emitters of an OpInfo name that have the same fallbacks."""
    dtype_groups, emitter_groups = defaultdict(list), defaultdict(list)
    for (name, emitter, dtype), operators in sorted(allowed.items()):
        dtype_groups[name, emitter, tuple(sorted(operators))].append(dtype)
    for (name, emitter, operators), dtypes in dtype_groups.items():
        emitter_groups[name, ",".join(dtypes), operators].append(emitter)
    lines = [
        " ".join([name, ",".join(emitters), dtypes, *operators])
        for (name, dtypes, operators), emitters in emitter_groups.items()
    ]
    path.write_text("\n".join([build_header(), *lines, ""]))


def update_allowed_fallbacks(rows, path=LIST_PATH):
    """Replace the entries of the cases in `rows`, which are rows of a results file, and keep the others."""
    allowed = read_allowed_fallbacks(path)
    for row in rows:
        if "fallbacks" in row and (match := _TEST_ID.search(row["test"])):
            emitter, name, dtype = match.groups()
            allowed[name, emitter, dtype] = set(row["fallbacks"])
    write_allowed_fallbacks(allowed, path)
    return allowed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help=f"from a run on the emulated {CHIP_NAME} with the installed torch")
    allowed = update_allowed_fallbacks(map(json.loads, parser.parse_args().results.read_text().splitlines()))
    print(f"{LIST_PATH} lists {len(allowed)} cases, {sum(map(bool, allowed.values()))} of them with fallbacks")


if __name__ == "__main__":
    main()
