"""The commands that need no model answer at once, because they import no large library."""

import subprocess
import sys

from tests.docs.pages import ROOT

SCRIPT = """
import contextlib, sys

def check(step):
    heavy = {"torch", "transformers", "ray", "vllm"} & sys.modules.keys()
    assert not heavy, f"{step} imports {heavy}"

import vlmtap
check("import vlmtap")
assert "numpy" not in sys.modules

from vlmtap.cli import _COMMANDS, main
for words, status in [
    (["--help"], 0),
    *(([name, "--help"], 0) for name in _COMMANDS),
    *(([name, "--no-such-flag"], 2) for name in _COMMANDS),
    (["extract", "photos", "out", "--model", "any", "--tap", "final:nothing"], 2),
    (["inspect", sys.argv[1]], 0),
]:
    try:
        ended = main(words)
    except SystemExit as stop:
        ended = stop.code
    assert ended == status, f"{words} ended with {ended}"
    check(words)
"""


def test_help_a_wrong_flag_and_inspect_import_no_large_library():
    store = ROOT / "tests/store/release_2059e89"
    run = subprocess.run([sys.executable, "-c", SCRIPT, store], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-1000:]
