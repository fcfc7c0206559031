"""Every point and selection, under everything the engine does, on tiny LLaVA."""

import asyncio
import os
import time
from dataclasses import replace

import psutil
import pytest
import torch

from tests.engine import questions, tap_language
from tests.engine.harness import TOLERANCE, ask, assert_same, running_engine
from tests.engine.processes import shared_memory
from tests.engine.questions import write_heads
from tests.tiny import build, picture
from vlmtap.errors import BadRequestError, CaptureError, TooLargeError
from vlmtap.types.request import Embeddings, ImageSlot, Message, Request

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

STEP_BUDGET = 128
LAYOUTS = [
    pytest.param({"preparers": 2}, id="one-rank"),
    pytest.param({"tensor_parallel": 2}, id="two-ranks"),
    pytest.param({"pipeline_parallel": 2}, id="two-stages"),
    pytest.param({"overlap": True}, id="async-one-rank", marks=pytest.mark.full),
    pytest.param({"overlap": True, "tensor_parallel": 2, "kv_heads": 1}, id="async-two-ranks-one-kv"),
    pytest.param({"overlap": True, "pipeline_parallel": 2}, id="async-two-stages", marks=pytest.mark.full),
    pytest.param(
        {"tensor_parallel": 2, "pipeline_parallel": 2, "kv_heads": 1},
        id="two-by-two-one-kv",
        marks=pytest.mark.full,
    ),
]
POINTS = [
    *(f"{point}:all" for point in ("embed", "layer.*", "final")),
    *(f"layer.*.{part}:all" for part in ("attn", "mid", "mlp", "mlp_act", "q", "k", "v", "z")),
    *("vision.*", "projector", "image_embeds"),
]
TOKENS = [
    "last",
    "last_step",
    "prompt",
    "image",
    "text",
    "generated",
    "all",
    "image/sample7",
    "text/1..",
    "-4..",
    "generated/before",
]
CAT, DOG = picture(400, 300, seed=1), picture(120, 500, seed=2)

one_layout = pytest.mark.parametrize("llava", LAYOUTS[:1], indirect=True)
"""For what is decided before a request reaches the ranks, or after."""


@pytest.fixture(scope="module", params=LAYOUTS)
def llava(request, tmp_path_factory):
    layout = dict(request.param)
    model = build("llava", tmp_path_factory.mktemp("llava"), kv_heads=layout.pop("kv_heads", 2))
    # Room for two prompts with an image, and too little for both to generate for long.
    engine_args = {
        "max_num_batched_tokens": STEP_BUDGET,
        "max_model_len": 1280,
        "block_size": 32,
        "num_gpu_blocks_override": 42,
    }
    with running_engine(model, engine_args=engine_args, heads=write_heads(model.parent), **layout) as running:
        modes = [rank["async_scheduling"] for rank in running.stats()["ranks"]]
        assert modes == [layout.get("overlap", False)] * running.plan.ranks
        yield running


def count(running, name):
    stats = running.stats()
    return stats.get(name) or stats["ranks"][0].get(name, 0)


def test_every_point(llava):
    steps = count(llava, "steps")
    record, _ = llava.check(
        ask(POINTS, CAT, max_new_tokens=4),
        ask(POINTS, DOG, prompt="A longer question? " * 3, max_new_tokens=2),
    )
    assert count(llava, "steps") - steps > 2 * 576 // STEP_BUDGET
    assert count(llava, "shared_steps")
    assert record.features["vision_3_all"].shape[0] == 577  # The block past the feature layer.
    assert (record.features["layer_3_all"] - record.features["final_all"]).abs().max() > 0.1


def test_a_kill_would_leave_no_shared_memory(llava):
    files = shared_memory(psutil.Process().children(recursive=True))
    assert files or llava.plan.ranks == 1
    assert not list(filter(os.path.exists, files))


def test_the_last_block_runs_only_for_the_wanted_rows(llava):
    def saved():
        return llava.stats()["ranks"][-1]["rows_saved"]

    before = saved()
    llava.check(ask(["final:last", "layer.3.mlp:prompt/-3.."], picture(90, 70, seed=71), max_new_tokens=2))
    assert saved() - before > 400
    before = saved()
    llava.check(ask(["final:last", "layer.3.mlp_act:last"], picture(90, 70, seed=72)))
    assert saved() == before


def test_every_selection_and_pool(llava):
    check_every_selection_and_pool(llava, new_tokens=5)


@one_layout
@pytest.mark.parametrize("new_tokens", [0, 1])
def test_selections_when_no_token_is_fed_back(llava, new_tokens):
    check_every_selection_and_pool(llava, new_tokens)


def check_every_selection_and_pool(llava, new_tokens):
    taps = [
        f"{point}:{tokens}{pool}"
        for point in ("embed", "layer.-2", "layer.1.mlp_act", "final")
        for tokens in TOKENS
        for pool in ("", "+l2", ":mean", ":max", ":mean+l2")
    ]
    taps += ["vision.1:cls", "vision.-1:patches:mean", "projector:sample5", "image_embeds:3..9:max"]
    llava.check(ask(taps, CAT, max_new_tokens=new_tokens, seed=3), ask(taps, max_new_tokens=new_tokens))


@one_layout
def test_module_paths(llava):
    request = ask(
        [
            "hf=model.language_model.norm:all",
            "engine=language_model.model.norm:all",
            *(
                f"language_model.layers.-1.{module}:all"
                for module in (
                    "input_layernorm",
                    "post_attention_layernorm",
                    "self_attn.k_proj",
                    "mlp.up_proj",
                )
            ),
            *(f"language_model.layers.0.mlp.{module}:all" for module in ("gate_proj", "act_fn")),
            *(
                f"model.vision_tower.encoder.layers.1.{m}"
                for m in ("layer_norm1", "self_attn", "layer_norm2", "mlp")
            ),
        ],
        DOG,
    )
    llava.check(request)


@one_layout
def test_last_step_is_what_an_overwriting_hook_holds(llava):
    (record,) = llava.extract(ask(["language_model.norm:last_step"], CAT, max_new_tokens=6))
    model, held = llava.reference.model, {}
    pixels = llava.reference.processor.image_processor(CAT, return_tensors="pt")["pixel_values"]
    with model.get_submodule("model.language_model.norm").register_forward_hook(
        lambda module, args, output: held.update(output=output)
    ):
        input_ids = torch.tensor([record.prompt_token_ids])
        model.generate(input_ids=input_ids, pixel_values=pixels, max_new_tokens=6, do_sample=False)
    assert held["output"].shape == (1, 1, 256)
    feature = record.features["language_model_norm_last_step"]
    torch.testing.assert_close(feature, held["output"][0, 0], atol=TOLERANCE, rtol=0)


def test_operations(llava):
    questions.check_operations(llava)


def test_selections_by_index_text_and_region(llava):
    tap_language.check_selections(llava)


@one_layout
def test_merged_and_compact_rows(llava):
    tap_language.check_storage_ops(llava)


def test_adding_a_head(llava, tmp_path):
    tap_language.check_add_head(llava, tmp_path)


def test_logprobs_and_attention(llava):
    cached = count(llava, "cached_tokens")
    questions.check_logprobs_and_attention(llava)
    assert count(llava, "cached_tokens") - cached >= 3 * 544


def test_edits(llava):
    questions.check_edits(llava)


def test_blocks_subspaces_and_clamps(llava):
    taps = ["layer.1.attention[-3..,each]:all", "layer.1.z:last_step+heads[1,2]"]
    taps += ["vision.1.attention[cls]:patches", "vision.0.attention[sample5,each]:sample7"]
    questions.check_edits(llava, questions.EAGER_EDITS, taps)


def test_ablating_one_head_equals_a_hook_on_the_input_of_o_proj(llava):
    taps = ["h=final:all"]
    (alone,) = llava.extract(ask(taps, DOG))
    shared_steps = count(llava, "shared_steps")
    ablated, neighbour = llava.extract(ask(taps, CAT, edits=["layer.1.z+heads[2]+scale[0]"]), ask(taps, DOG))
    assert count(llava, "shared_steps") > shared_steps
    assert_same(neighbour, alone)

    model = llava.reference.model
    pixels = llava.reference.processor.image_processor(CAT, return_tensors="pt")["pixel_values"]
    inputs = {"input_ids": torch.tensor([ablated.prompt_token_ids]), "pixel_values": pixels}
    o_proj, head = model.get_decoder().layers[1].self_attn.o_proj, torch.arange(2 * 64, 3 * 64)
    with torch.no_grad():
        plain = model.model(**inputs).last_hidden_state[0]
        with o_proj.register_forward_pre_hook(lambda _, args: args[0].index_fill(-1, head, 0)):
            hooked = model.model(**inputs).last_hidden_state[0]
    torch.testing.assert_close(ablated.features["h"], hooked, atol=TOLERANCE, rtol=0)
    assert (hooked - plain).abs().max() > 0.01


@one_layout
def test_patching_one_image_into_another(llava):
    taps = ["rows=embed:image", "final:last"]
    dog, cat = llava.extract(ask(taps, DOG), ask(taps, CAT))
    (patched,) = llava.check(
        ask(taps, CAT, edits=["embed:image+set[T]"], tensors={"T": dog.features["rows"]})
    )
    assert_same(patched, dog)
    assert (cat.features["final_last"] - dog.features["final_last"]).abs().max() > 0.01


def test_caches_hide_no_row(llava):
    taps = ["layer.1:all", "final:text:mean"]
    a, b = ask(taps, CAT), ask(taps, DOG)
    tower = replace(a, taps=("vision.0", "projector", "final:last"))
    for request in (a, a, b, a, tower, tower):
        llava.check(request)
    llava.check(a, a, tower, tower)


def test_questions_about_one_image_share_its_prefill(llava):
    image = picture(200, 200, seed=7)
    llava.check(ask(["final:last"], image))
    cached = count(llava, "cached_tokens")
    llava.check(*(ask(["final:last"], image, prompt=f"Question {n}?") for n in range(20)))
    assert count(llava, "cached_tokens") - cached >= 20 * 544

    cached = count(llava, "cached_tokens")
    llava.check(ask(["final:300.."], image))
    assert count(llava, "cached_tokens") - cached == 288  # The whole blocks before the first row wanted.


def test_neighbours_change_nothing(llava):
    taps = ["layer.2.q:all", "final:image:max", "projector:all:mean"]
    llava.check(*(ask(taps, picture(40 + 31 * n, 400 - 17 * n, n), prompt="Why? " * n) for n in range(16)))


def test_the_same_request_twenty_times(llava):
    llava.check(*[ask(["layer.0.mlp_act:last", "layer.3.k:last", "final"], CAT)] * 20)


def test_preemption_neither_doubles_nor_drops_rows(llava):
    taps = ["layer.1.v:all", "final:all:mean", "final:generated", "vision.1:patches:mean"]
    taps += ["layer.2.attention[-20..]:sample9", "logprob:all", "layer.1:image:max+norm+logits+top2"]
    edits = {"edits": ["layer.0:600..+add[T]", "projector+scale[2]"], "tensors": questions.TENSORS}
    edits["edits"] += ["layer.2.attention[600..]:image/..99+block"]
    before = count(llava, "preemptions")
    # Each prompt ends just short of its share of the cache, so that generating overflows it.
    length = len(llava.expected(ask(taps, CAT, prompt="")).prompt_token_ids)
    requests = [
        ask(taps, picture(90, 90, n), prompt="?" * (636 - length), max_new_tokens=12, **edits if n else {})
        for n in range(3)
    ]
    llava.check(*requests)
    assert count(llava, "preemptions") > before


@one_layout
def test_an_urgent_request_passes_those_that_wait(llava):
    finished, queue_formed = [], asyncio.Event()

    async def one(request, urgent):
        async with llava.engine.admit(request, urgent=urgent) as run:
            if urgent:
                await queue_formed.wait()
            finished.append((request, await run()))
            queue_formed.set()

    async def together():
        rows = [ask(["final:last"], picture(50, 50, 40 + n), id=str(n), max_new_tokens=4) for n in range(13)]
        await asyncio.gather(*(one(request, urgent=request.id == "12") for request in rows))

    llava.run(together())
    assert [request.id for request, _ in finished].index("12") < 10
    for request, record in finished:
        assert_same(record, llava.expected(request))


def test_requests_that_stop_at_different_steps(llava):
    taps = ["final:generated", "final:last_step", "layer.0:all:mean", "layer.2.mlp_act:generated:max"]
    taps += ["logprob:generated", "layer.1.attention[generated]", "final:all:mean+logits+top2"]
    requests = [
        ask(taps, prompt=f"Count to {n}.", id=str(n), max_new_tokens=24, temperature=1) for n in range(4)
    ]
    stopping = []
    for n, (request, free) in enumerate(zip(requests, llava.extract(*requests), strict=True)):
        letters = [letter for letter in free.output_text if letter.isascii() and letter.isalnum()]
        stopping.append(
            replace(request, sampling=request.sampling.model_copy(update={"stop": (letters[n // 2],)}))
        )
    lengths = [len(record.output_token_ids) for record in llava.check(*stopping)]
    assert len(set(lengths)) > 1
    assert min(lengths) < 24

    shortest = stopping[lengths.index(min(lengths))]

    async def on_a_busy_loop():
        """The stop text is noticed late, so the engine runs on."""
        task = asyncio.ensure_future(llava.engine.extract(shortest))
        while not task.done():
            time.sleep(0.05)
            await asyncio.sleep(0)
        return task.result()

    def runs_a_surplus_step():
        steps = count(llava, "steps")
        record = llava.run(on_a_busy_loop())
        assert_same(record, llava.expected(shortest, record.output_token_ids))
        assert len(record.output_token_ids) == min(lengths)
        return count(llava, "steps") - steps > min(lengths)

    assert any(runs_a_surplus_step() for _ in range(10))


@one_layout
def test_several_images_and_turns(llava):
    turns = (
        Message("system", ("Be brief.",)),
        Message("user", (ImageSlot(), "One?")),
        Message("assistant", ("Cat.",)),
        Message("user", ("Two?", ImageSlot())),
        Message("assistant", ("Dog.",)),
    )
    taps = ("answer=final:answer", "image=layer.0:image", "vision=vision.0", "cls=vision.2:cls", "projector")
    (record,) = llava.check(Request("chat", turns, (CAT, DOG), taps))
    answer = llava.reference.processor.decode(record.token_ids("answer"), skip_special_tokens=True)
    assert "".join(answer.split()) == "Cat.Dog."
    assert record.patches["image"][576 + 25].tolist() == [1, 0, 1, 1]
    assert record.patches["cls"].tolist() == [[0, 0, -1, -1], [1, 0, -1, -1]]
    assert (record.patches["answer"] == -1).all()


@one_layout
def test_raw_text_and_token_ids(llava):
    (text,) = llava.check(Request("raw", "Look: <image> What?", (CAT,), ("final:all",)))
    (expanded,) = llava.extract(Request("raw", text.prompt_token_ids, (CAT,), ("final:all",)))
    assert_same(expanded, text)
    image_token = llava.reference.processor.image_token_id
    llava.check(Request("ids", [40, image_token, 41], (CAT,), ("final:all",)), Request("ids", [40, 41, 42]))


def test_embeddings_in(llava):
    request = ask(["layer.1:all", "final:last_step"], CAT, max_new_tokens=3)
    llava.assert_feeds_back(request)
    (tower,) = llava.extract(ask(["features=vision.-2:patches"], CAT))
    request = replace(request, taps=(*request.taps, "projector"))
    features = replace(request, images=(Embeddings(tower.features["features"], "before_projector"),))
    for record in llava.extract(features, request):
        assert_same(record, llava.expected(request))


@pytest.mark.parametrize(
    ("bad", "error", "cause"),
    [
        (ask(["final"], Embeddings(torch.zeros(576, 17))), BadRequestError, r"\[576, 17\] fit neither"),
        (ask(["final"], Embeddings(torch.zeros(1, 5, 256))), BadRequestError, "shape"),
        (
            ask(["vision.0"], Embeddings(torch.zeros(5, 256), "after_projector")),
            BadRequestError,
            "after that point",
        ),
        (ask(["final"], b"<html>"), BadRequestError, "image"),
        (Request("raw", "<image><image>", (CAT,)), BadRequestError, "2 <image> placeholders for 1"),
        (ask(["layer.4"], CAT), BadRequestError, "4 blocks"),
        (ask(["final"], CAT, CAT, CAT), TooLargeError, "limit of 1280 tokens"),
        (ask(['final+logits+cols["Yes sir"]']), BadRequestError, "'Yes sir' is not one token"),
        (ask(["final"], edits="embed:-2..+scale[0]", max_new_tokens=3), BadRequestError, "generation ends"),
        (
            ask(["final"], edits="embed+set[T]", tensors={"T": torch.ones(2, 256)}),
            BadRequestError,
            "2 rows for",
        ),
        (Request("ids", [10**7]), BadRequestError, "vocabulary"),
    ],
)
@one_layout
def test_a_bad_request_fails_alone(llava, bad, error, cause):
    with pytest.raises(error, match=cause):
        llava.extract(bad)
    llava.check(ask(["final"]))


OVERFLOWING = Embeddings(torch.full((576, 128), 3e38), "before_projector")


def test_an_overflow_fails_alone_and_leaves_no_trace_in_the_blocks_that_it_used(llava):
    taps = ["layer.1:all", "final:all:max"]
    for n in range(2):  # Together, they write to most of the cache.
        with pytest.raises(CaptureError, match=r"layer\.1:all.* not finite.*float32"):
            llava.extract(ask(taps, OVERFLOWING, prompt=f"{n}?", id=str(n)))
    repeats = count(llava, "repeats")
    llava.check(*(ask(taps, prompt=f"{n}: why" + "?" * n, max_new_tokens=2) for n in range(20)))
    assert count(llava, "repeats") == repeats


def test_an_overflow_does_not_reach_those_who_share_its_prefix(llava):
    image, text = picture(64, 64, seed=98), "<image>" + "0123456789" * 4
    with pytest.raises(CaptureError, match="not finite"):
        llava.extract(Request("bad", f"{text}<image>", (image, OVERFLOWING)))
    llava.check(Request("first", f"{text}?", (image,)))
    repeats, cached = count(llava, "repeats"), count(llava, "cached_tokens")
    llava.check(Request("second", f"{text}!", (image,)))
    assert (count(llava, "repeats"), count(llava, "cached_tokens")) == (repeats, cached + 608)


def test_a_spoilt_prefix_is_evicted_by_the_first_request_that_finds_it(llava):
    request = ask(["final:last"], picture(64, 64, seed=97))
    llava.check(request)
    llava.on_ranks("spoil_kv_cache")
    repeats = count(llava, "repeats")
    for _ in range(2):
        llava.check(request)
    assert count(llava, "repeats") == repeats + 1
    llava.run(llava.engine._llm.reset_prefix_cache())


@pytest.mark.parametrize("temperature", [0, 1])
def test_tokens_are_never_drawn_from_logits_that_overflowed(llava, temperature):
    with pytest.raises(CaptureError, match="logits are not finite"):
        llava.extract(ask(["embed:generated"], OVERFLOWING, max_new_tokens=3, temperature=temperature))


@one_layout
def test_rows_from_before_an_overflow_are_delivered(llava):
    (record,) = llava.extract(ask(["embed:text"], OVERFLOWING))
    assert_same(record, llava.expected(ask(["embed:text"], CAT)))


def test_sampling_does_not_depend_on_how_the_prompt_was_chunked(llava):
    image = picture(70, 70, seed=99)
    in_chunks, from_the_cache = (
        llava.check(ask(["final:last_step"], image, max_new_tokens=6, temperature=2))[0] for _ in range(2)
    )
    assert in_chunks.output_token_ids == from_the_cache.output_token_ids


@one_layout
def test_extreme_image_sizes(llava):
    llava.check(*(ask(["final"], picture(*size)) for size in [(1, 1), (1000, 1), (500, 3), (26, 28)]))


def test_no_state_outlives_500_requests_with_aborts(llava):
    async def one(n):
        request = ask(
            ["layer.1.q:all", "final:all:mean", "layer.0.attention"],
            edits=["embed+scale[2]"] * (n % 2),
            prompt=str(n),
            max_new_tokens=200 if n % 5 == 0 else 0,
        )
        async with llava.engine.admit(request) as run:
            running = asyncio.ensure_future(run())
            if n % 5 == 0:
                await asyncio.sleep(n % 7 / 20)
                running.cancel()
            await asyncio.wait([running])
            return running.cancelled() or running.result() is None

    async def all_of_them():
        return [
            aborted
            for start in range(0, 500, 20)
            for aborted in await asyncio.gather(*map(one, range(start, start + 20)))
        ]

    assert sum(llava.run(all_of_them())) >= 90  # A few may reach their end token first.
    for _ in range(1200):  # Ranks hear of the last request's end one step later.
        stats = llava.stats()
        if not any(rank["held"] for rank in stats["ranks"]):
            break
        time.sleep(0.1)
    assert [stats["held"], *(rank["held"] for rank in stats["ranks"])] == [0] * (1 + llava.plan.ranks)
