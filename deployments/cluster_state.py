"""A key-value store in Ray, for state that must survive the restart of a replica or a feeder."""

import hashlib
import pickle
from dataclasses import dataclass
from typing import Any

from ray.experimental import internal_kv

_NAMESPACE = "vlmtap"


@dataclass(frozen=True)
class ClusterState:
    """The keys of one topic. Ray's head node holds them, since an actor can be killed for memory."""

    topic: str

    def get(self, name: str) -> Any:
        data = internal_kv._internal_kv_get(self._key(name), namespace=_NAMESPACE)
        return None if data is None else pickle.loads(data)

    def put(self, name: str, value: object) -> None:
        internal_kv._internal_kv_put(self._key(name), pickle.dumps(value), namespace=_NAMESPACE)

    def delete(self, name: str) -> None:
        internal_kv._internal_kv_del(self._key(name), namespace=_NAMESPACE)

    def take_all(self) -> list[Any]:
        """Returns every value and deletes them all."""
        keys = internal_kv._internal_kv_list(self._key(""), namespace=_NAMESPACE)
        values = [self.get(key.decode().removeprefix(self._key(""))) for key in keys]
        self.clear()
        return [value for value in values if value is not None]

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._key(""), del_by_prefix=True, namespace=_NAMESPACE)

    def _key(self, name: str) -> str:
        return f"{self.topic}/{name}"


def activity_state(store: str) -> ClusterState:
    """Returns the state in which replicas report their progress on the job that writes this store."""
    return ClusterState(f"activity {hashlib.sha256(store.encode()).hexdigest()}")
