"""Who may call the service, and which Ray cluster a command joins."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import ray

from tests.deployments.fakes import INFO
from vlmtap.deployments import app, cluster
from vlmtap.deployments.ingress import deployment
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.errors import UsageError, VlmtapError
from vlmtap.types.settings import EngineSettings, take_settings


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("VLMTAP_API_KEY", raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "gpu-node"])
def test_the_command_refuses_to_listen_beyond_loopback_without_a_key(monkeypatch, host):
    monkeypatch.setattr(app, "_check_port", None)
    with pytest.raises(UsageError, match=r"VLMTAP_API_KEY.*--no-api-key"):
        app.serve_forever(EngineSettings(model="m"), ServiceSettings(host=host))


@pytest.mark.parametrize(
    ("host", "settings", "starts"),
    [
        ("0.0.0.0", {}, False),
        ("0.0.0.0", {"api_key": "k"}, True),
        ("0.0.0.0", {"no_api_key": True}, True),
        ("127.0.0.1", {}, True),
        ("::1", {}, True),
        ("localhost", {}, True),
    ],
)
def test_the_ingress_goes_by_the_address_of_serve_s_proxy(monkeypatch, host, settings, starts):
    """Both as it is built, which is before any weights load, and as it starts, by when Serve is up."""
    monkeypatch.setattr(deployment, "proxy_host", lambda: host)
    for name in ("keep_to_loopback", "upload_seconds", "EngineHealth"):
        monkeypatch.setattr(deployment, name, lambda *_: None)
    for step in (deployment.bind_ingress, deployment.Ingress):
        arguments = (SimpleNamespace(app_name="a"), INFO, ServiceSettings(**settings))
        if starts:
            assert step(*arguments)
        else:
            with pytest.raises(UsageError, match=r"0\.0\.0\.0.*no_api_key"):
                step(*arguments)


def test_a_running_cluster_needs_a_key_or_a_refusal_of_one(monkeypatch):
    """It cannot know whether the shell of `serve run` had a key, even on loopback."""
    monkeypatch.setattr(app.ray, "is_initialized", lambda: True)
    monkeypatch.setattr(app, "_plan_service", lambda *_: None)
    monkeypatch.setattr(app, "build_service", lambda _, settings: settings)
    with pytest.raises(UsageError, match=r"already running.*no_api_key"):
        app.build({"model": "m"})
    assert app.build({"model": "m", "no_api_key": True}).api_key is None
    monkeypatch.setenv("VLMTAP_API_KEY", "k")
    assert app.build({"model": "m"}).api_key == "k"


@pytest.mark.parametrize(("command", "expected"), [("run", "True"), ("start", "False")])
def test_a_worker_knows_whether_serve_run_started_it(tmp_path, command, expected):
    worker = "from vlmtap.deployments.proxy import *; print(cluster_started_by_serve_run())"
    (tmp_path / "serve").write_text(
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    )
    said = subprocess.check_output([sys.executable, tmp_path / "serve", command, "config.yaml"], text=True)
    assert said.strip() == expected


def test_no_api_key_overrides_the_environment_and_contradicts_a_key(monkeypatch):
    monkeypatch.setenv("VLMTAP_API_KEY", "for a client")
    assert ServiceSettings(no_api_key=True).api_key is None
    assert ServiceSettings(no_api_key="false").api_key == "for a client"
    with pytest.raises(UsageError, match="not both") as refused:
        take_settings(ServiceSettings, {"api_key": "hush", "no_api_key": True})
    assert "hush" not in str(refused.value)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "192.0.2.1:8000", "origin": "http://192.0.2.1:8000"}, 200),
        ({"host": "[::1]:8000", "origin": "http://[::1]:8000"}, 200),
        ({"host": "tap.corp.test:443", "origin": "https://tap.corp.test"}, 200),
        ({"host": "127.0.0.1:8000", "origin": "http://tap.corp.test"}, 200),
        ({"host": "127.0.0.1:8000", "origin": "https://proxy.test", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "192.0.2.1:8000", "origin": "http://other.test"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, 403),
        ({"host": "localhost:8000", "origin": "null"}, 403),
        ({"host": "localhost:8000", "origin": "http://["}, 403),
    ],
)
def test_a_browser_may_call_only_from_the_service_s_own_origin(server, headers, status):
    server.configure(server_names=["Tap.corp.test"])
    assert server.http.post("/v1/features", json={}, headers=headers).status_code == status


def test_without_a_key_the_service_answers_only_to_its_own_names(server):
    def status(host, **headers):
        return server.http.get("/v1/taps", headers={"host": host, **headers}).status_code

    own = ["localhost:1", "LOCALHOST.", "10.0.0.5", "[::1]:80", socket.gethostname()]
    assert {status(host) for host in own} == {200}
    assert {status(host) for host in ("other.test:8000", "localhost.other.test", "[")} == {403}
    assert "--server-name" in server.http.get("/v1/taps", headers={"host": "other.test"}).text
    assert server.http.get("/healthz", headers={"host": "other.test"}).status_code == 200
    server.configure(server_names=["*.corp.test"])
    assert (status("a.corp.test:8000"), status("acorp.test")) == (200, 403)
    server.configure(api_key="k")
    assert status("other.test", authorization="Bearer k") == 200


@pytest.fixture
def starts(monkeypatch, tmp_path):
    """The options of each call to a `ray.init` that starts nothing."""
    calls = []
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda **options: calls.append(options))
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    return calls


@pytest.fixture
def noted(tmp_path):
    """The file in which `ray start` notes its address, with something listening there."""
    (tmp_path / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (file := tmp_path / "ray/ray_current_cluster").write_text(f"127.0.0.1:{listener.getsockname()[1]}")
        file.chmod(0o644)
        yield file


@pytest.mark.parametrize("owner", ["this user", "another user", "anyone", "a link"])
def test_a_noted_cluster_is_joined_only_if_the_note_is_this_user_s(starts, noted, monkeypatch, owner):
    address = noted.read_text()
    if owner == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: noted.stat().st_uid + 1)
    elif owner == "anyone":
        noted.chmod(0o666)
    elif owner == "a link":
        noted.symlink_to(noted.rename(noted.with_name("target")))
    with cluster.connect():
        assert starts[0]["address"] == (address if owner == "this user" else "local")
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    if owner != "this user":
        with pytest.raises(UsageError, match="RAY_ADDRESS"), cluster.connect():
            pass


@pytest.mark.parametrize(
    ("message", "kind", "tries"),
    [("The current node timed out during startup.", VlmtapError, 3), ("Wrong version", RuntimeError, 1)],
)
def test_only_a_start_that_times_out_is_tried_again(starts, monkeypatch, message, kind, tries):
    def fail(**options):
        starts.append(options)
        raise RuntimeError(message)

    monkeypatch.setattr(ray, "init", fail)
    with pytest.raises(kind, match="ray start --head" if tries > 1 else message), cluster.connect():
        pass
    assert len(starts) == tries


@pytest.mark.cluster
def test_ray_works_after_a_start_that_timed_out(monkeypatch):
    from ray._private import services

    real, first = services.get_node, []

    def get_node(*arguments):
        if first:
            return real(*arguments)
        first.extend(psutil.Process().children())
        raise Exception("The current node timed out during startup.")

    before = set(psutil.Process().children())
    monkeypatch.setattr(services, "get_node", get_node)
    with cluster.connect(new=True):
        assert ray.get(ray.remote(lambda: 7).remote()) == 7
        assert {process.is_running() for process in set(first) - before} == {False}
