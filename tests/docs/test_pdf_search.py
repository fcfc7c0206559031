"""The example on searching PDFs, and its two scripts."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.docs.pages import ROOT, commands, run_page
from tests.store.compact import rounded
from tests.store.stores import write_features

PAGE = "docs/how-to/pdf-search.md"


def run_script(name, *arguments):
    runpy.run_path(str(ROOT / "examples" / name))["main"](*arguments)


def test_the_comparison_of_compact_forms(tmp_path, capsys):
    pages = torch.randn(30, 64, 128, generator=torch.Generator().manual_seed(0))
    taps = {"float32": "final:all", "bits": "final:all+bits", "third": "final:all+int8"}
    features = {
        str(number): {"float32": rows, "bits": rounded(rows, "bits"), "third": rounded(rows[:21], "int8")}
        for number, rows in enumerate(pages)
    }
    run_script("compact_forms.py", write_features(tmp_path, features, taps))
    rows = [line.strip("| %").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    sizes, kept = ({row[0].strip("`"): float(row[place]) for row in rows} for place in (2, 3))
    assert sizes == pytest.approx({"float32": 1, "bits": 1 / 32, "third": 21 * 132 / (64 * 512)}, abs=0.003)
    assert kept["float32"] == 100 > kept["bits"] > 100 * 10 / 29


@pytest.mark.engine
@pytest.mark.full
def test_the_commands_find_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_script("make_pdfs.py")
    printed = {}
    for words in commands(PAGE):
        if words[1].startswith("build/"):  # The others need a pretrained retriever.
            command, env = [sys.executable, "-m", "vlmtap", *words], os.environ | {"RAY_ADDRESS": "local"}
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed[words[0]] = done.stdout
    assert printed["search"].splitlines()[1].endswith("orchard.pdf#page=3")
    assert Path("build/pdf_search/hits.png").exists()
    best = run_page(PAGE)["hits"][0]
    assert (best["id"], best["file"], best["page"]) == ("orchard.pdf#page=3", "orchard.pdf", 3)
