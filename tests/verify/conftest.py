import functools

import pytest

from tests.tiny import build
from vlmtap.verify import Reference


@pytest.fixture(scope="session")
def reference_of(tmp_path_factory):
    @functools.cache
    def load(family, **overrides):
        return Reference(str(build(family, tmp_path_factory.mktemp(family), **overrides)), "float32")

    return load
