"""The whole application on Ray, through Serve's proxy, with a double in place of the engine."""

import asyncio
import os
import socket
import time
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

import vlmtap
from tests.service.fakes import INFO, fake_plan, png, record_for
from vlmtap.batch import ShardBatch
from vlmtap.client import Client
from vlmtap.deployments import app, replica
from vlmtap.deployments.cluster import connect
from vlmtap.deployments.metrics import metrics_urls
from vlmtap.deployments.service_settings import ServiceSettings
from vlmtap.errors import TooLargeError, UnavailableError
from vlmtap.request import Request
from vlmtap.store import Manifest, WriteSession

pytestmark = pytest.mark.cluster


class EngineDouble:
    """A request's id says how it goes. Files in `notes` tell the test what happened."""

    def __init__(self, notes):
        if (notes / "died").exists():
            raise RuntimeError("it stays dead")
        self._notes = notes

    @asynccontextmanager
    async def admit(self, request, limits=None, **_):
        if request.id == "large":
            raise TooLargeError(f"more than {limits.max_tokens} tokens")
        yield lambda: self._run(request)

    async def _run(self, request):
        if request.id == "die":
            (self._notes / "died").touch()
            os._exit(1)
        if request.id == "slow":
            (self._notes / "waiting").touch()
            try:
                await asyncio.Event().wait()
            finally:
                (self._notes / "cancelled").touch()
        return record_for(request)

    def check_health(self):
        pass

    def shutdown(self):
        pass


class Replica(replica.EngineReplica):
    async def __init__(self, plan, spans_nodes):
        async def start(*_):
            return EngineDouble(plan.notes)

        replica.Engine = SimpleNamespace(start=start)
        await super().__init__(plan, spans_nodes)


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
        leaving.sendall(b'POST /v1/features HTTP/1.1\r\nHost: a\r\nContent-Length: 13\r\n\r\n{"id":"slow"}')
        wait_until((service.notes / "waiting").exists)
        with pytest.raises(UnavailableError, match="max_requests"):
            service.client.extract()
        assert httpx.get(f"{service.url}/healthz", timeout=60).status_code == 200
        for _ in range(2):  # A steady gauge must outlast its first scrape.
            wait_until(lambda: metric("vlmtap_queue_rows", source="http", stage="running") == 1)
    wait_until((service.notes / "cancelled").exists)
    wait_until(lambda: metric("vlmtap_rows_total", outcome="cancelled") == 1)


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


def test_a_dead_engine_gives_503(service):
    with pytest.raises(UnavailableError, match="engine stopped"):
        service.client.extract(id="die")
    wait_until(lambda: httpx.get(f"{service.url}/healthz", timeout=60).status_code == 503)
