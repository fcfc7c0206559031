import pytest

from tests.store.stores import write_mixed


@pytest.fixture(scope="package")
def mixed(tmp_path_factory):
    return write_mixed(tmp_path_factory.mktemp("mixed"))
