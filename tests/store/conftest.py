import pytest

from tests.store.stores import write_mixed
from vlmtap.store.format import lease


@pytest.fixture(params=["folder", "s3"])
def url(request, tmp_path):
    return str(tmp_path / "run") if request.param == "folder" else request.getfixturevalue("s3_url")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.1)


@pytest.fixture(scope="package")
def mixed(tmp_path_factory):
    return write_mixed(tmp_path_factory.mktemp("mixed"))
