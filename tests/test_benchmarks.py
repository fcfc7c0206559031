"""Nothing else runs the benchmarks, so a name that moves in the source would break them unnoticed."""

import ast
import pkgutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.engine  # Some of these names are in modules that import vLLM.


def test_what_they_import_from_the_project_exists():
    names = {
        f"{node.module}.{alias.name}"
        for file in (ROOT / "benchmarks").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ("vlmtap", "tests")
        for alias in node.names
    }
    assert names
    for name in sorted(names):
        pkgutil.resolve_name(name)
