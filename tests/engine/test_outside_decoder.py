"""A decoder that another package describes, in one file."""

from pathlib import Path

import pytest

from tests.engine.harness import ask, running_engine
from tests.tiny import build
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.errors import BadRequestError
from vlmtap.types.settings import EngineSettings

pytestmark = pytest.mark.engine

TAPS = ["layer.1:all", "layer.0.k:all", "layer.1.mid:all", "layer.0.mlp:all"]


def install_from_the_docs(folder):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    (code,) = [block for block in page.split("```") if "class Granite(" in block]
    (folder / "acme-1.dist-info").mkdir(parents=True)
    (folder / "acme_taps.py").write_text(code.removeprefix("python"))
    (folder / "acme-1.dist-info" / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (folder / "acme-1.dist-info" / "entry_points.txt").write_text(
        "[vlmtap.families]\na = acme_taps:Granite\n"
    )


def test_it_gets_its_points_early_exit_and_the_compiled_path(tmp_path, monkeypatch):
    model = build("granite", tmp_path / "model")
    with pytest.raises(BadRequestError, match="not mapped"):
        plan_engine(EngineSettings(model=str(model)), TAPS, False, gpu=False)
    install_from_the_docs(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    with running_engine(model, taps=TAPS, engine_args={"enforce_eager": False}) as running:
        running.check(ask(TAPS), ask(TAPS, prompt="And a longer one?"))
        (rank,) = running.stats()["ranks"]
    assert rank["decoder_blocks"] == 2 and rank["graphs_compiled"] + rank["graphs_loaded"] > 0
