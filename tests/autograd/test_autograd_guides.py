"""The examples in the guides run, and check their own results."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "printed"), [("pylayer.md", 1), ("threads.md", 0)])
def test_the_examples_run(page, printed):
    text, output = (DOCS / page).read_text(encoding="utf-8"), []
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    namespace = {"__name__": "guide", "print": output.append}
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that tracebacks give the line
        exec(compile(padding + block[1], str(DOCS / page), "exec"), namespace)
    namespace.clear()
    assert len(blocks) >= 2 and len(output) == printed
    for shown in output:
        assert f"# {str(shown).splitlines()[0]}" in text
    output.clear()
