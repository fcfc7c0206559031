"""The whole application on Ray, through Serve's proxy, with a double in place of the engine."""

import asyncio
import ipaddress
import os
import socket
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import psutil
import pytest
import ray
import torch
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.exceptions import OutOfMemoryError

import vlmtap
from tests.deployments.fakes import INFO, fake_plan, png, record_for
from tests.deployments.speculators_client import IGNORE_DEPRECATION
from tests.deployments.stand_in import Replica
from vlmtap.client import Client
from vlmtap.deployments import app
from vlmtap.deployments.batch import ShardBatch
from vlmtap.deployments.cluster import connect
from vlmtap.deployments.ingress.deployment import HandleBackend
from vlmtap.deployments.metrics import metrics_urls
from vlmtap.deployments.proxy import proxy_host
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.deployments.tokenizer_options import TokenizerOptions
from vlmtap.errors import TooLargeError, UnavailableError
from vlmtap.store import Manifest, WriteSession
from vlmtap.types.request import Request

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    plan = fake_plan()
    plan.notes = tmp_path_factory.mktemp("notes")
    settings = ServiceSettings(max_requests=1, store_root=str(tmp_path_factory.mktemp("root")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        patch.setenv("RAY_metrics_report_interval_ms", "500")
        patch.setattr(app, "EngineReplica", Replica)
        with connect(new=True):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
            app.deploy(app.build_service(plan, settings), "probe", "/")
            with Client(url := f"http://127.0.0.1:{port}", retry_for=0) as client:
                yield SimpleNamespace(url=url, port=port, client=client, notes=plan.notes)
            serve.shutdown()


def wait_until(condition):
    while not condition():
        time.sleep(0.1)


def health(service):
    return httpx.get(f"{service.url}/healthz", timeout=60).status_code


def own_processes(title=""):
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * " ".join(process.cmdline()).startswith(title)
    return found


def metric(name, **labels):
    (url,) = metrics_urls()
    page = httpx.get(url, headers=get_auth_headers_if_auth_enabled({}), timeout=60).raise_for_status()
    families = text_string_to_metric_families(page.text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"ray_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_records_errors_and_pages_cross_the_proxy(service):
    expected = record_for(Request("a", "", taps=("final:all",))).features["final_all"]
    assert torch.equal(service.client.extract(png(), taps="final:all").features["final_all"], expected)
    with pytest.raises(TooLargeError, match=r"^more than 100 tokens$"):
        service.client.extract(id="large")
    for path in ("/", "/page/main.js", "/docs", "/openapi.json"):
        assert httpx.get(service.url + path, timeout=60).status_code == 200
    assert "/v1/features" in httpx.get(f"{service.url}/openapi.json", timeout=60).json()["paths"]


def test_a_hang_up_reaches_the_engine(service):
    with socket.create_connection(("127.0.0.1", service.port)) as leaving:
        leaving.sendall(
            b'POST /v1/features HTTP/1.1\r\nHost: localhost\r\nContent-Length: 13\r\n\r\n{"id":"slow"}'
        )
        wait_until((service.notes / "waiting").exists)
        with pytest.raises(UnavailableError, match="max_requests"):
            service.client.extract()
        assert httpx.get(f"{service.url}/healthz", timeout=60).status_code == 200
        for _ in range(2):  # A steady gauge must outlast its first scrape.
            wait_until(lambda: metric("vlmtap_queue_rows", source="http", stage="running") == 1)
    wait_until((service.notes / "cancelled").exists)
    wait_until(lambda: metric("vlmtap_rows_total", outcome="cancelled") == 1)


@IGNORE_DEPRECATION
def test_an_answer_streams_through_the_proxy_and_so_do_its_errors_and_a_hang_up(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key="none", max_retries=0) as client:
        ask = partial(client.completions.create, model="fake", stream=True)
        assert [chunk.choices[0].text for chunk in ask(prompt="a")] == ["so ", "it is"]
        assert ask(prompt="a", stream=False).choices[0].text == "it is"
        with pytest.raises(openai.APIStatusError, match=r"413.*too long"):
            ask(prompt="large")
        with pytest.raises(openai.APIError, match=r"^a rank failed$"):
            list(ask(prompt="fail"))
        with ask(prompt="slow") as unfinished:
            assert next(unfinished).choices[0].text == "so "
    wait_until((service.notes / "answer cancelled").exists)
    chat = {"messages": [{"role": "user", "content": "a"}]}
    render = partial(httpx.post, f"{service.url}/v1/chat/completions/render", json=chat, timeout=60)
    wait_until(lambda: render().status_code != 429)
    assert render().json() == {"token_ids": [5, 6, 7]}


def test_the_engine_s_preparers_count_the_tokens_of_a_prompt_that_is_cut(service):
    """The stand-in has no processor, so the replica cannot have counted them itself."""
    request, engine = Request("a", "", (png(),)), serve.get_deployment_handle("engine", "probe")
    assert engine.tokenize.remote(request, TokenizerOptions(most_tokens=2)).result() == [5, 6]


def test_serve_s_own_address_decides_whether_a_key_is_needed(service):
    in_a_task = ray.remote(num_cpus=0)(proxy_host).remote()  # A config file's application is built in one.
    assert proxy_host() == ray.get(in_a_task) == "127.0.0.1"
    assert httpx.get(f"{service.url}/v1/taps", timeout=60).json()["limits"]["max_tokens"] == 100
    assert httpx.get(f"{service.url}/v1/taps", headers={"host": "other.test"}, timeout=60).status_code == 403


def test_prometheus_sees_requests_rows_bytes_and_times(service, tmp_path):
    assert vlmtap.open(service.client.store("kept", id="a").store).ids() == ["a"]
    columns = tuple(bound.column for bound in INFO.catalog.bind(["final"]))
    with WriteSession(tmp_path, Manifest({}, columns)) as session:
        batch = ShardBatch(session.target, tuple(Request(name, "", taps=("final",)) for name in "abc"))
        assert serve.get_deployment_handle("engine", "probe").write_shard.remote(batch).result().stored == 3

    for name, labels, value in [
        ("serve_num_http_requests_total", {"status_code": "201"}, 1),
        ("vlmtap_rows_total", {"source": "job", "outcome": "ok"}, 3),
        ("vlmtap_feature_bytes_total", {"source": "job"}, 3 * 8 * 4),
        ("vlmtap_wait_seconds_count", {"source": "job"}, 3),
        ("vlmtap_capture_seconds_count", {"source": "job"}, 3),
        ("vlmtap_upload_seconds_count", {"source": "job"}, 1),
        ("vlmtap_upload_seconds_count", {"source": "http"}, 1),
    ]:
        while (found := metric(name, **labels)) < value:
            time.sleep(0.1)
        assert found == value, name


def test_nothing_listens_beyond_loopback(service):
    listening = set()
    for process in own_processes():
        with suppress(psutil.NoSuchProcess):
            sockets = [one for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
            listening |= {(process.name(), *one.laddr) for one in sockets}
    assert service.port in {port for _, _, port in listening}
    assert [entry for entry in listening if not is_loopback(entry[1])] == []


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def test_a_replica_killed_for_memory_gives_503_with_the_cause(monkeypatch):
    async def killed():
        raise OutOfMemoryError("worker 1")

    monkeypatch.setattr("vlmtap.deployments.ingress.deployment.upload_seconds", lambda: None)
    method = SimpleNamespace(remote=lambda *_: asyncio.create_task(killed()))
    backend = HandleBackend(SimpleNamespace(extract=method), INFO, None)
    with pytest.raises(UnavailableError, match="the node ran out of memory"):
        asyncio.run(backend.extract(Request("a", ""), None))


def test_the_engine_outlives_serve_s_controller(service):
    engine = (service.notes / "pid").read_text()
    (controller,) = own_processes("ray::ServeController")
    controller.suspend()
    try:
        time.sleep(2)  # Whatever the ingress knew is now old.
        assert health(service) in (200, 503)
    finally:
        controller.kill()
    wait_until(lambda: serve.status().applications["probe"].status != "DEPLOYING")
    wait_until(lambda: "RECOVERING" not in engine_states())
    assert engine_states() == {"RUNNING": 1}
    wait_until(lambda: health(service) == 200)
    assert service.client.extract(id="a").id == "a"
    assert (service.notes / "pid").read_text() == engine


def engine_states():
    return serve.status().applications["probe"].deployments["engine"].replica_states


def test_health_is_503_from_the_core_s_death_until_its_replacement_runs(service):
    engine = app.build_engine(fake_plan())._bound_deployment
    assert engine._deployment_config.health_check_period_s <= 1
    (service.notes / "hold").touch()
    (service.notes / "core died").touch()
    wait_until(lambda: health(service) == 503)
    wait_until((service.notes / "held").exists)
    assert health(service) == 503
    (service.notes / "hold").unlink()
    wait_until(lambda: health(service) == 200)
    assert service.client.extract(id="a").id == "a"


def test_a_dead_engine_gives_503(service):
    (service.notes / "changed").touch()
    with pytest.raises(UnavailableError, match="engine stopped"):
        service.client.extract(id="die")
    wait_until(lambda: health(service) == 503)
    wait_until(lambda: "failed to start" in str(serve.status().applications["probe"].deployments["engine"]))

    def refusal():
        with pytest.raises(UnavailableError) as refused:
            service.client.extract()
        return str(refused.value)

    # The ingress polls the controller, so it may see the failure later than this test does.
    wait_until(lambda: "try again" not in refusal())
    assert refusal() == "the engine did not start: the weights changed"
