"""The manual's tables match the result files and the reason codes."""

import importlib.util
import json
import re
from pathlib import Path

import pytest

from torch_npu._inductor.reasons import ReasonCode

ROOT = Path(__file__).parents[2]
_spec = importlib.util.spec_from_file_location("generate_tables", ROOT / "ci" / "generate_tables.py")
generate_tables = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(generate_tables)

RESULT = {
    "command": "bench",
    "hardware": "a GPU",
    "versions": "torch 2.14",
    "commit": "0123abc",
    "columns": ["Family", "Stock", "Ours"],
    "rows": [["scan", 8000, 1000], ["scan", 1.5, 0.75], ["scan", "error", 1], ["matmul", None, 1]],
    "ratios": {"Speedup": ["Stock", "Ours"]},
    "summary": {"group_by": "Family", "columns": {"Mean": ["geometric_mean", "Speedup"], "Min": ["min", "Speedup"]}},
}


def create_project(root, page_text, **overrides):
    """Write a page and the result file `times.json` under `root`, and return the page's path."""
    (root / "benchmarks" / "results").mkdir(parents=True)
    (root / "benchmarks" / "results" / "times.json").write_text(json.dumps(RESULT | overrides))
    (root / "docs").mkdir()
    page = root / "docs" / "page.md"
    page.write_text(page_text)
    return page


def test_pages_are_up_to_date():
    assert generate_tables.update_pages(ROOT, check_only=True) == [], "run `python ci/generate_tables.py`"


def test_each_result_file_has_one_table():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    table_names = re.findall(r"^<!-- table: (\w+) -->$", manual, re.MULTILINE)
    assert sorted(table_names) == sorted(path.stem for path in (ROOT / "benchmarks" / "results").glob("*.json"))


def test_every_reason_code_is_documented():
    section = (ROOT / "docs" / "debugging.md").read_text().split("### Reason codes")[1].split("\n#")[0]
    assert sorted(re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE)) == sorted(ReasonCode)


def test_stale_region_is_reported_and_rewritten(tmp_path):
    stale_text = "before\n<!-- table: times -->\nstale\n<!-- end table -->\nafter\n"
    page = create_project(tmp_path, stale_text)
    assert generate_tables.update_pages(tmp_path, check_only=True) == [page]
    assert page.read_text() == stale_text
    assert generate_tables.update_pages(tmp_path, check_only=False) == [page]
    assert page.read_text().splitlines() == [
        "before",
        "<!-- table: times -->",
        "",
        "| Family | Stock | Ours | Speedup |",
        "|---|---|---|---|",
        "| scan | 8,000 | 1,000 | 8.00x |",
        "| scan | 1.5 | 0.75 | 2.00x |",
        "| scan | error | 1 | - |",
        "| matmul | - | 1 | - |",
        "",
        "Measured by `bench` on a GPU, with torch 2.14, at commit 0123abc.",
        "",
        "<!-- end table -->",
        "after",
    ]
    assert generate_tables.update_pages(tmp_path, check_only=True) == []


def test_summary_omits_undefined_ratios(tmp_path):
    page = create_project(tmp_path, "<!-- summary: times -->\n<!-- end table -->\n")
    generate_tables.update_pages(tmp_path, check_only=False)
    assert "| scan | 4.00x | 2.00x |\n| matmul | - | - |\n| **All** | 4.00x | 2.00x |\n" in page.read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"commit": ""}, "times.json lacks commit"), ({"rows": [["scan", 1]]}, "has 2 cells, expected 3")],
)
def test_invalid_result_file_raises(tmp_path, overrides, message):
    create_project(tmp_path, "<!-- table: times -->\n<!-- end table -->\n", **overrides)
    with pytest.raises(ValueError, match=message):
        generate_tables.update_pages(tmp_path, check_only=False)


def test_unterminated_region_raises_and_keeps_the_page(tmp_path):
    text = "<!-- table: times -->\nprose\n<!-- summary: times -->\n<!-- end table -->\n"
    page = create_project(tmp_path, text)
    with pytest.raises(ValueError, match="2 start markers but 1 regions"):
        generate_tables.update_pages(tmp_path, check_only=False)
    assert page.read_text() == text
