"""The list of fallbacks that the OpInfo test allows."""

import pytest
from operator_fallbacks import LIST_PATH, build_header, read_allowed_fallbacks, update_allowed_fallbacks


def create_row(case_id, *fallbacks):
    return {"test": f"test_operators.py::test_operator[{case_id}]", "fallbacks": list(fallbacks)}


def test_update_replaces_only_the_cases_in_the_results(tmp_path):
    path = tmp_path / "fallbacks.txt"
    rows = [create_row(f"{emitter}-abs-{dtype}") for emitter in ("default", "dvm") for dtype in ("bool", "int64")]
    update_allowed_fallbacks([*rows, create_row("default-linalg.det-float32", "aten.abs.default")], path)
    skipped_row = {"test": "test_operators.py::test_operator[default-sin-bool]"}
    allowed = update_allowed_fallbacks([create_row("default-linalg.det-float32", "aten.lu.default"), skipped_row], path)
    assert path.read_text().splitlines()[1:] == [
        "abs default,dvm bool,int64",
        "linalg.det default float32 aten.lu.default",
    ]
    assert read_allowed_fallbacks(path) == allowed and len(allowed) == 5


def test_list_for_another_torch_release_has_no_cases(tmp_path):
    path = tmp_path / "fallbacks.txt"
    path.write_text("# torch 1.0\nabs default bool\n")
    assert not read_allowed_fallbacks(path)


def test_committed_list_applies_to_the_installed_torch():
    if (header := LIST_PATH.read_text().splitlines()[0]) != build_header():
        pytest.skip(f"OpInfo fallbacks are unchecked, because the list's header is {header!r}")
    assert read_allowed_fallbacks()["abs", "default", "float32"] == set()
