"""Asks a service for hidden states with speculators' own client or, if it is absent, as it would."""

import importlib.util
import runpy
from pathlib import Path

import pytest

IGNORE_DEPRECATION = pytest.mark.filterwarnings("ignore:deprecated$")
"""OpenAI's client warns at each call of /v1/completions."""


def fetch_hidden_states(client, token_ids, messages=None):
    """Returns the path of the file."""
    (model,) = (listed.id for listed in client.models.list())
    if package := importlib.util.find_spec("speculators"):
        # The client needs only openai, while the package around it has many more dependencies.
        own = runpy.run_path(str(Path(package.origin).parent / "data_generation/vllm_client.py"))
        item = {"input_ids": token_ids, "messages": messages}
        return own["generate_hidden_states"](client, model, item, max_retries=0)[0]
    extra = {"return_token_ids": True}
    if messages is None:
        reply = client.completions.create(model=model, prompt=token_ids, max_tokens=1, extra_body=extra)
        assert reply.choices[0].prompt_token_ids == token_ids
    else:
        extra |= {"add_generation_prompt": False, "continue_final_message": False}
        reply = client.chat.completions.create(model=model, messages=messages, max_tokens=1, extra_body=extra)
        assert reply.prompt_token_ids == token_ids
    return reply.kv_transfer_params["hidden_states_path"]
