"""The manual's Python examples run, and its relative links resolve."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
EXAMPLES = {
    f"{page.name}-{i}": code
    for page in sorted(PAGES)
    for i, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.skipif(not hasattr(torch, "npu"), reason="the examples use an npu")
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name):
    torch._dynamo.reset()
    exec(compile(EXAMPLES[name], name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"`+[^`]*`+", "", page.read_text())
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
