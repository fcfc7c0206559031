"""Finds the examples in the manual's pages, and runs them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each `vlmtap` command in the page's shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    lines = [line for line in lines if not line.startswith(("kubectl", "uv run deptry"))]
    found = (re.search(r"(?:^|\s)vlmtap (\w.*)", line) for line in lines)
    return [shlex.split(command[1], comments=True) for command in found if command]


def run_page(page, **names):
    """Runs the page's Python blocks in order, as one script, and returns its variables."""
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), names)
    return names


def run_block(page, word, **names):
    """Runs the page's only Python block that contains `word`, and returns its variables."""
    (code,) = (block for block in blocks(page, "python") if word in block)
    exec(compile(code, page, "exec"), names)
    return names
