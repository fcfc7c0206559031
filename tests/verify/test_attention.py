"""The reference's heads, blocks and tower attention, and the ranks' tower attention against it."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.actors.worker.simulation import as_received
from tests.tiny import FAMILIES, TEXT_ONLY, picture
from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.actors.families import find_family
from vlmtap.actors.families.tower_attention import from_encoder_attention
from vlmtap.actors.planning.catalog import build_catalog
from vlmtap.actors.planning.plan import plan_engine
from vlmtap.actors.preprocess.prompt_processor import PromptProcessor
from vlmtap.actors.worker import hooks
from vlmtap.actors.worker.recorder import Recorder
from vlmtap.actors.worker.tracker import BatchSegment, ColumnShard
from vlmtap.types.messages import build_prompt
from vlmtap.types.request import Request
from vlmtap.types.settings import EditSettings, EngineSettings, PromptSettings, SamplingSettings
from vlmtap.verify.hooks import attention_module

IMAGES = picture(150, 90, seed=1), picture(60, 120, seed=2)
EVERY_TOWER = [
    name if name in ("idefics3", "qwen2_5_vl") else pytest.param(name, marks=pytest.mark.full)
    for name in FAMILIES
    if name not in TEXT_ONLY
]


def catalog_of(reference):
    return build_catalog(find_family(reference.model.config), "tiny", None, "float32", {})


def request_for(taps, edits=(), images=IMAGES[:1], new_tokens=0):
    prompt, sampling = (
        build_prompt(PromptSettings(), len(images)),
        SamplingSettings(max_new_tokens=new_tokens),
    )
    return Request("row", prompt, images, tuple(taps), sampling, edit_settings=EditSettings(edits=edits))


def run(reference, taps, edits=(), **options):
    catalog, request = catalog_of(reference), request_for(taps, edits, **options)
    forced = [70] * request.sampling.max_new_tokens
    return reference.extract(request, catalog.bind(taps), forced, catalog.bind_edits(edits, {}))


@pytest.mark.parametrize("family", EVERY_TOWER)
def test_a_block_renormalises_the_weights_and_changes_the_heads_output(reference_of, family):
    reference = reference_of(family)
    catalog = catalog_of(reference)
    layer = next(name for name, point in catalog.points.items() if point.is_attention and point.per_token)
    z = layer.replace("attention", "z")
    taps = [f"a={layer}[last_step,each]", f"z={z}:last_step+heads[1]", f"other={z}:last_step+heads[0]"]
    plain = run(reference, taps, new_tokens=3)
    keys = len(plain.prompt_token_ids) - 2
    blocked = run(reference, taps, [f"{layer}:{keys}+heads[1]+block"], new_tokens=3)
    expected = plain.attention("a").clone()
    expected[1, :, keys] = 0
    torch.testing.assert_close(blocked.attention("a"), expected / expected.sum(-1, keepdim=True))
    torch.testing.assert_close(blocked.features["other"], plain.features["other"])
    assert not torch.allclose(blocked.features["z"], plain.features["z"], atol=1e-5)
    assert not run(reference, taps, [f"{layer}:all+block"], new_tokens=3).features["z"].any()


def test_an_edit_of_one_head_equals_a_hook_on_the_input_of_o_proj(reference_of):
    reference = reference_of("idefics3")
    edited = run(reference, ["h=final:all"], ["layer.1.z+heads[2]+scale[0]"])
    o_proj = reference.model.get_decoder().layers[1].self_attn.o_proj
    with o_proj.register_forward_pre_hook(lambda _, args: args[0].index_fill(-1, torch.arange(128, 192), 0)):
        hooked = run(reference, ["h=final:all"], ["final+scale[1]"])
    torch.testing.assert_close(edited.features["h"], hooked.features["h"])


class EncoderAttention(torch.nn.Module):
    """Takes the arguments of vLLM's module of that name."""

    def forward(self, query, key, value, cu_seqlens=None):
        pass


@pytest.mark.parametrize("family", EVERY_TOWER)
def test_the_ranks_compute_the_towers_weights_as_transformers_does(reference_of, family, monkeypatch):
    reference, point, calls = reference_of(family), "vision.0.attention", []
    module = attention_module(reference.model, point)
    source = sys.modules[type(module).__module__]
    original = source.eager_attention_forward

    def attend(caller, query, key, value, *args, **kwargs):
        if caller is module:
            scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
            calls.extend(
                (*pair, scale) for pair in zip(query.transpose(1, 2), key.transpose(1, 2), strict=True)
            )
        return original(caller, query, key, value, *args, **kwargs)

    monkeypatch.setattr(source, "eager_attention_forward", attend)
    taps = [
        f"each={point}[sample9,each]:patches/3..",
        f"mean={point}",
        f"sum={point}[..40]:patches/sample20+sum",
        f"one={point}[2]:3+heads[1]",
    ]
    # transformers pads Gemma 4's images, and masks Pixtral's from each other within one sequence.
    images = IMAGES[:1] if family.startswith(("gemma4", "mistral3")) else IMAGES
    expected = run(reference, taps, images=images)

    settings = EngineSettings(model=reference.model.name_or_path, dtype="float32")
    plan, request = plan_engine(settings, None, generate=False, gpu=False), request_for(taps, images=images)
    layout = PromptProcessor(plan).prepare(request).layout
    builder = RecordBuilder(0, request, plan.info.catalog.bind(taps), layout)
    rows = len(layout.patches("vision"))
    queries, keys = (torch.cat([call[part] for call in calls])[:rows] for part in (0, 1))
    bounds = np.minimum(np.cumsum([0, *(len(call[0]) for call in calls)]), rows)
    for rank in range(2):
        # A neighbour's image comes first in the batch.
        own = [torch.cat([some[:5], some]).chunk(2, 1)[rank][None] for some in (queries, keys)]
        layer, sent = EncoderAttention(), []
        layer.num_heads, layer.num_kv_heads, layer.head_size = own[0].shape[2], *own[1].shape[2:]
        layer.scale = calls[0][2]
        recorder = Recorder({point: ColumnShard(rank, 2)}, sent.append)
        hooks.attach(hooks.HookSite(point, layer, 0, list, tower_attention=from_encoder_attention), recorder)
        recorder.open(as_received(builder.capture_plan))
        with recorder.step():
            recorder.expect("vision", [BatchSegment(1, 0, 0, 5), BatchSegment(0, 5, 0, rows)])
            layer(*own, None, cu_seqlens=torch.tensor([0, *(bounds + 5)]))
        assert not sent[0].failures
        for row_range in sent[0].row_ranges():
            builder.add(*row_range)
    record = builder.record([], "")
    torch.testing.assert_close(record.features, expected.features)
    torch.testing.assert_close(record.positions, expected.positions)
    torch.testing.assert_close(record.features["mean"].sum(0), torch.ones(queries.shape[1]))


@pytest.mark.parametrize("family", ["idefics3", pytest.param("gemma4", marks=pytest.mark.full)])
def test_towers_whose_queries_and_keys_are_projected_again(reference_of, family):
    reference, point, calls = reference_of(family), "vision.0.attention", []
    module, (_, read) = (
        attention_module(reference.model, point),
        find_family(reference.model.config).tower_attention,
    )

    def fused_projection(rows):
        return [torch.cat([linear(rows) for linear in (module.q_proj, module.k_proj, module.v_proj)], -1)]

    def keep(_, args, kwargs):
        # vLLM's SmolVLM has one fused projection, and its Gemma 4 has transformers' own modules.
        fused = SimpleNamespace(
            qkv_proj=fused_projection, head_dim=module.head_dim, scale=module.head_dim**-0.5
        )
        calls.append(
            read(module if family == "gemma4" else fused, *args, **kwargs | {"attention_mask": None})
        )

    with module.register_forward_pre_hook(keep, with_kwargs=True):
        record = run(reference, [f"a={point}[..5,each]:..9"], images=(picture(80, 70, seed=5),))
    queries, keys = calls[0].queries[:5], calls[0].keys[:9]
    scores = torch.einsum(
        "qhd,khd->hqk", queries, keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
    )
    expected = record.attention("a") / record.attention("a").sum(-1, keepdim=True)
    torch.testing.assert_close((scores * calls[0].scale).softmax(-1), expected)
