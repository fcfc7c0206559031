import argparse
import json
import subprocess
import sys

import pytest

from tests.jobs.mock_engine import INFO, png
from vlmtap.cli import main
from vlmtap.cli.flags import add_settings_flags
from vlmtap.cli.taps import point_table
from vlmtap.store import Manifest, WriteSession, write_failures
from vlmtap.types.catalog import Catalog, Point
from vlmtap.types.record import Failure
from vlmtap.types.settings import EngineSettings, SamplingSettings, take_settings


def parse(kind, words):
    parser = argparse.ArgumentParser()
    add_settings_flags(parser, kind)
    return take_settings(kind, vars(parser.parse_args(words.split())))


def test_flags_become_settings():
    words = "--model m --replicas 2 --trust-remote-code --processor-arg split=False --processor-arg a=b=c"
    assert parse(
        EngineSettings, words + ' --engine-arg max-num-seqs=8 --engine-arg x={"y":[1]}'
    ) == EngineSettings(
        model="m",
        replicas=2,
        trust_remote_code=True,
        processor_args={"split": False, "a": "b=c"},
        engine_args={"max_num_seqs": 8, "x": {"y": [1]}},
    )
    assert parse(SamplingSettings, "--stop a --stop b --temperature .5") == SamplingSettings(
        stop=("a", "b"), temperature=0.5
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "COMMAND"),
        ("extract photos out", "--model"),
        ("extract photos out --model m --tap final:mean", "final:all:mean"),
        ("extract photos out --model m --limit 0", "limit"),
        ("extract photos out --model m --tensor-parallel two", "tensor_parallel"),
        ("extract photos out --model m --engine-arg x", "KEY=VALUE"),
        ("extract photos out --model m --engine-arg x={y:1}", "JSON"),
        ("extract photos out --service s --replicas 2", "replicas"),
        ("extract photos out --service s --dtype float16", "--model"),
        ("extract missing out --model m", "missing"),
        ("extract empty out --model m", "empty"),
        ("serve --model m --port 0", "port"),
        ("inspect photos", "not a vlmtap store"),
    ],
)
def test_a_mistake_gets_one_line(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for folder in ("photos", "empty"):
        (tmp_path / folder).mkdir()
    (tmp_path / "photos/a.png").write_bytes(png(0))
    assert main(words.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_inspect(tmp_path, capsys):
    columns = tuple(bound.column for bound in INFO.catalog.bind(["final", "rows=final:all"]))
    with WriteSession(tmp_path, Manifest({"model": "mock"}, columns)) as session:
        write_failures(session.target, [Failure("a\x1b.jpg", "decode", "empty")])
    assert main(["inspect", str(tmp_path)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for part in (
        "0 stored, 1 failed",
        "model mock",
        "rows final:all [rows, 3]",
        r'"a\u001b.jpg" decode empty',
    ):
        assert part in text
    main(["inspect", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["failed"] == 1


def test_alike_blocks_are_folded():
    points = [Point(f"layer.{n}.mlp_act", 16 if n < 3 else 32, True) for n in range(4)]
    points += [Point("projector", 8, False), Point("hidden", 8, True, listed=False)]
    catalog = Catalog("m", None, "float32", {p.name: p for p in points}, {}, {"connector": "projector"})
    assert point_table(catalog)[1:] == [
        ("layer.N.mlp_act", "0 to 2", "16", "token", ""),
        ("layer.N.mlp_act", "3", "32", "token", ""),
        ("projector", "", "8", "patch", "connector"),
    ]


def test_reading_and_checking_arguments_import_nothing_heavy():
    code = (
        "import sys, vlmtap, vlmtap.cli.extract, vlmtap.cli.serve, vlmtap.cli.taps; vlmtap.open; "
        "print({'ray', 'vllm', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
