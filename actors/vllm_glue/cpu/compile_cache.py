"""Lets vLLM load a graph that it compiled on a CPU. Left alone, it fails to, and compiles at every start."""

from typing import Any

import torch

_load = torch.compiler.load_compiled_function


def install() -> None:
    torch.compiler.load_compiled_function = _load_finished


def _load_finished(*args: Any, **kwargs: Any) -> Any:
    loaded = _load(*args, **kwargs)
    # vLLM expects its GPU back end's wrapper. A CPU's plain Inductor graph has nothing left to load.
    graph: Any = loaded._artifacts.compiled_fn  # type: ignore[attr-defined]
    graph.finalize_loading = lambda vllm_config: None
    return loaded
