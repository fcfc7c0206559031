"""vLLM's connector for `extract_hidden_states`, less its pinned memory and events, which need a GPU."""

from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as example


class UnpinnedConnector(example.ExampleHiddenStatesConnector):
    def _submit_async_write(self, pending: Any) -> None:
        empty_like = torch.empty_like
        with mock.patch.object(torch, "empty_like", lambda tensor, **_: empty_like(tensor)):
            super()._submit_async_write(pending)
        if event := self._req_copy_events.get(pending.req_id):  # Only the first rank copies.
            event.query = lambda: True
