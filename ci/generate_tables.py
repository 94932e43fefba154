"""Rewrites the manual's tables from the result files in benchmarks/results/.

    python ci/generate_tables.py [--check]

In a page, the lines between `<!-- table: NAME -->` and `<!-- end table -->` become the rows of NAME.json and their
provenance. With `<!-- summary: NAME -->`, they become its summary. docs/contributing.md describes the file format.
"""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
PROVENANCE_KEYS = ("command", "hardware", "versions", "commit")
AGGREGATES = {"geometric_mean": statistics.geometric_mean, "min": min}
REGION = re.compile(r"(<!-- (table|summary): (\w+) -->\n)((?:(?!<!--).)*)(<!-- end table -->)", re.DOTALL)

type Result = dict[str, Any]
type Row = dict[str, Any]


def load_result(path: Path) -> Result:
    result = json.loads(path.read_text(), parse_float=Decimal)  # Decimal keeps trailing zeros
    if missing_keys := [key for key in (*PROVENANCE_KEYS, "columns", "rows") if not result.get(key)]:
        raise ValueError(f"{path.name} lacks {', '.join(missing_keys)}")
    for row in result["rows"]:
        if len(row) != len(result["columns"]):
            raise ValueError(f"{path.name}: row {row} has {len(row)} cells, expected {len(result['columns'])}")
    return result


def compute_rows(result: Result) -> list[Row]:
    """Return the rows with their ratios. A ratio is None unless both of its operands are numbers."""
    rows = [dict(zip(result["columns"], cells)) for cells in result["rows"]]
    for row in rows:
        for name, (numerator, denominator) in result.get("ratios", {}).items():
            is_defined = all(isinstance(row[column], int | Decimal) for column in (numerator, denominator))
            row[name] = float(row[numerator] / row[denominator]) if is_defined else None
    return rows


def compute_summary(result: Result) -> list[Row]:
    """Return the aggregates of the ratios for each group of rows, and then for all rows."""
    rows, group_column = compute_rows(result), result["summary"]["group_by"]
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[group_column], []).append(row)
    summary = []
    for group_name, members in {**groups, "**All**": rows}.items():
        summary.append({group_column: group_name})
        for name, (aggregate, column) in result["summary"]["columns"].items():
            ratios = [row[column] for row in members if row[column] is not None]
            summary[-1][name] = AGGREGATES[aggregate](ratios) if ratios else None
    return summary


def format_cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case float():  # only ratios are floats
            return f"{value:.2f}x"
        case int():
            return f"{value:,}"
    return str(value)


def format_line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(format_cell, cells))} |\n"


def format_table(rows: Sequence[Row]) -> str:
    return format_line(rows[0]) + "|---" * len(rows[0]) + "|\n" + "".join(format_line(row.values()) for row in rows)


def format_region(kind: str, result: Result) -> str:
    if kind == "summary":
        return f"\n{format_table(compute_summary(result))}\n"
    provenance = "Measured by `{command}` on {hardware}, with {versions}, at commit {commit}.".format(**result)
    return f"\n{format_table(compute_rows(result))}\n{provenance}\n\n"


def render_page(text: str, results_directory: Path) -> str:
    def render_region(match: re.Match[str]) -> str:
        start, kind, name, _, end = match.groups()
        return start + format_region(kind, load_result(results_directory / f"{name}.json")) + end

    rendered, region_count = REGION.subn(render_region, text)
    if (marker_count := len(re.findall(r"^<!-- (?:table|summary):", text, re.MULTILINE))) != region_count:
        raise ValueError(f"found {marker_count} start markers but {region_count} regions; check `<!-- end table -->`")
    return rendered


def update_pages(root: Path, check_only: bool) -> list[Path]:
    """Return the stale pages under `root`, and rewrite them unless `check_only`."""
    stale_pages = []
    for page in sorted((root / "docs").glob("*.md")):
        text = page.read_text()
        if (rendered := render_page(text, root / "benchmarks" / "results")) != text:
            stale_pages.append(page)
            if not check_only:
                page.write_text(rendered)
    return stale_pages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if a page is stale")
    check_only = parser.parse_args().check
    stale_pages = update_pages(ROOT, check_only)
    for page in stale_pages:
        print("stale:" if check_only else "updated:", page.relative_to(ROOT))
    return int(check_only and bool(stale_pages))


if __name__ == "__main__":
    sys.exit(main())
