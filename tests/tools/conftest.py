from tests.store.conftest import mixed

__all__ = ["mixed"]
