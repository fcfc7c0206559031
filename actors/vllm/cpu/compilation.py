"""The passes that vLLM runs over a graph before Inductor compiles it for a CPU."""

from typing import Any

from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager

from vlmtap.patching import set_existing


class CpuPassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        super().configure(config)
        # This pass looks up GPU operators, which are not loaded.
        set_existing(self, "fix_functionalization", CallableInductorPass(lambda graph: None, "nothing"))
