import argparse
import socket
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from tests.deployments.fakes import fake_plan
from vlmtap.cli import extract
from vlmtap.deployments import app
from vlmtap.deployments.placement import Node
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.errors import UsageError
from vlmtap.types.settings import EngineSettings

CONFIGS = Path(app.__file__).parent / "configs"


@pytest.mark.parametrize(
    ("name", "ranks"), [("cpu-quickstart", 1), ("llava-1.5-7b-2gpu", 2), ("llava-1.5-7b-2gpu-compiled", 2)]
)
def test_a_shipped_config_builds_and_listens_on_loopback(monkeypatch, name, ranks):
    config = ServeDeploySchema(**yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()))
    planned = []
    monkeypatch.setattr(app, "cluster_started_by_serve_run", lambda: True)
    monkeypatch.setattr(app.ray, "is_initialized", lambda: True)
    monkeypatch.setattr(app, "cluster_nodes", lambda: [Node("only", 2, 0)])
    monkeypatch.setattr("vlmtap.deployments.ingress.deployment.proxy_host", lambda: config.http_options.host)
    monkeypatch.setattr(app, "cluster_has_gpus", lambda: False)
    monkeypatch.setattr(app, "cluster_runs_bfloat16", lambda *_: False)
    monkeypatch.setattr(
        app, "plan_engine", lambda settings, *_, **__: planned.append(settings) or fake_plan()
    )
    app.build(config.applications[0].args)
    assert config.applications[0].import_path == "vlmtap.deployments.app:build"
    assert (config.http_options.host, planned[0].tensor_parallel) == ("127.0.0.1", ranks)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({}, "model: Field required"),
        ({"model": "m", "replica": 2}, "unknown argument 'replica'"),
        ({"model": "m", "port": 1}, "http_options"),
        ({"model": "m", "max_taps": 0}, "max_taps"),
        ({"model": "m", "taps": "final"}, "taps"),
    ],
)
def test_wrong_arguments_are_named(args, words):
    with pytest.raises(UsageError, match=words):
        app.build(args)


def test_a_busy_port_is_refused_before_anything_starts(monkeypatch):
    monkeypatch.setattr(app, "connect", None)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="already in use; "):
        app.serve_forever(EngineSettings(model="m"), ServiceSettings(port=taken.getsockname()[1]))


def test_the_kuberay_examples_hold_settings_that_vlmtap_takes():
    service, job = (
        yaml.safe_load((CONFIGS / f"kuberay/{name}.yaml").read_text())["spec"]
        for name in ("rayservice", "rayjob")
    )
    (application,) = ServeDeploySchema(**yaml.safe_load(service["serveConfigV2"])).applications
    with pytest.raises(UsageError, match="built on its cluster"):  # It comes after the settings' checks.
        app.build(application.args)
    extract.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(job["entrypoint"].split()[2:])
    assert int(args.replicas) == job["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]
    assert (
        service["rayClusterConfig"]["authOptions"]
        == job["rayClusterSpec"]["authOptions"]
        == {"mode": "token"}
    )
    for group in (service["rayClusterConfig"]["headGroupSpec"], *job["rayClusterSpec"]["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        (mount,), (volume,) = pod["containers"][0]["volumeMounts"], pod["volumes"]
        assert mount == {"name": volume["name"], "mountPath": "/dev/shm"}
        assert volume["emptyDir"]["medium"] == "Memory"
