"""The README and the manual: their examples run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
RUNNABLE = [
    "bind.md",
    "guards.md",
    "handles.md",
    "README.md",
    "runtime.md",
    "tensors.md",
    "pylayer.md",
    "threads.md",
    "distributed.md",
]


@pytest.mark.thread_unsafe(reason="starts a process")
@pytest.mark.iterations(1)
@pytest.mark.parametrize("name", RUNNABLE)
def test_the_examples_run_and_print_what_the_page_says(name):
    text = PAGES[name].read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    usable = [block for block in blocks if sys.version_info >= (3, 14) or ".ffi" not in block]
    command = [sys.executable, "-W", "error", "-c", "\n".join(usable)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert usable and (done.returncode, done.stderr) == (0, "")
    assert not done.stdout or f"# {done.stdout.splitlines()[0]}" in text


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
