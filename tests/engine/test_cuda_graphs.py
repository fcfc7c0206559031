"""A compiled engine with real CUDA graphs. Only `tests/run --gpu` runs it."""

import pytest

from tests.engine import questions
from tests.engine.harness import ask, running_engine
from tests.engine.test_fast_paths import CAT, DOG, EVERY_POINT
from tests.tiny import build
from vlmtap.tools.doctor.checks import run_checks

pytestmark = [pytest.mark.engine, pytest.mark.gpu_only]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_replayed_graphs_match_transformers_and_the_uncompiled_model(dtype, ranks, tmp_path):
    settings = {"heads": questions.write_heads(tmp_path), "edit_settings": questions.DECLARED_EDITS}
    model = build("llava", tmp_path / "llava", layers=2)
    with running_engine(model, taps=EVERY_POINT, dtype=dtype, tensor_parallel=ranks, **settings) as running:
        findings = running.run(run_checks(running.engine))
        assert findings.ok and all(rank.graph_sizes for rank in findings.ranks)
        running.check(ask(EVERY_POINT, CAT, max_new_tokens=4), ask(EVERY_POINT, DOG, max_new_tokens=2))
        if dtype == "float32":
            questions.check_operations(running)
            questions.check_edits(running)
