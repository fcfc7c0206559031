"""What can be checked of every page without running its examples."""

import ast
import re

import pytest

from tests.docs.pages import PAGES, ROOT, blocks, commands
from vlmtap import cli
from vlmtap.actors.families import _DECODERS
from vlmtap.taps.edits import parse_edit
from vlmtap.taps.parser import parse_tap

SOURCE_PATH = re.compile(
    r"(?<![\w/.])(?:vlmtap|actors|jobs|deployments|tests|benchmarks|examples|docs)/[\w./-]*[\w/]"
)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands_have_real_flags_taps_and_edits(page):
    for words in commands(page):
        args = vars(cli._parser(words[0]).parse_args(words))
        assert all(map(parse_tap, args.get("taps") or ()))
        assert all(map(parse_edit, args.get("edits") or ()))


def test_python_examples_are_valid_python():
    assert all(ast.parse(code, page).body for page in PAGES for code in blocks(page, "python"))


def test_the_files_that_pages_name_exist():
    named = {(page, path) for page in PAGES for path in SOURCE_PATH.findall((ROOT / page).read_text())}
    assert named and not [(page, path) for page, path in sorted(named) if not (ROOT / path).exists()]


def test_the_pages_that_the_source_names_exist():
    folders = ("vlmtap", "actors", "jobs", "deployments")
    files = [file for name in folders for file in (ROOT / name).rglob("*") if file.suffix in (".py", ".yaml")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named and named <= set(PAGES)


def test_the_models_page_lists_every_type_that_has_a_table():
    page = (ROOT / "docs/reference/models.md").read_text()
    listed = re.findall(r"`(\w+)`", re.search(r"The types with a table are (.*?)\.\n", page, re.DOTALL)[1])
    assert set(listed) == {kind for table in _DECODERS for kind in table.model_types}
