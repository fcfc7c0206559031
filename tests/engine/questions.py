"""Operations, scores, attention and edits on a tiny LLaVA, for engines of every layout."""

import json

import torch
from safetensors.torch import save_file

from tests.engine.harness import ask, assert_same
from tests.tiny import picture
from vlmtap.types.settings import EditSettings

CAT, DOG = picture(400, 300, seed=11), picture(120, 500, seed=12)
_noise = torch.randn(4, 256, generator=torch.Generator().manual_seed(0))
TENSORS = {"T": _noise[0], "ROWS": _noise[1:], "SHORT": _noise[0, :128]}
EDITS = [
    ["layer.0+add[T,0.5]"],
    ["layer.*:generated+ablate[T]", "embed:image/sample9+set[T]"],
    ["layer.1.attn:last+scale[-3]", "layer.1.mid:1..+add[T]", "layer.1.mlp:text+scale[0]"],
    ["layer.0.mid:126..129+set[ROWS]", "layer.0.mid+scale[2]", "final:generated/1..+add[T,2]"],
    ["layer.1.z:1..+heads[1,2]+add[SHORT]", "layer.1.mlp_act+cols[100..228]+set[SHORT]"],
    ["vision.1:patches/..300+add[SHORT]", "projector:sample3+set[ROWS]"],
]
EAGER_EDITS = [
    ["layer.1+ablate[ROWS]", "layer.0:3..6+add[ROWS,2]"],
    ["layer.1.z+ablate[T]", "layer.3.mlp_act+cols[100..228]+ablate[SHORT]"],
    ["layer.1+clamp[sae,417,40]", "layer.2.z:last+clamp[sae,3,8]"],
    ["layer.1..3.attention[text]:image+block"],
    ["layer.*.attention:0+block", "layer.1.attention[generated]:image/..300+heads[1,2]+block"],
]
DECLARED_EDITS = EditSettings(edits=EDITS[3] + EDITS[4], tensors=TENSORS)


def write_heads(folder):
    def noise(*shape):
        return torch.randn(shape, generator=generator) / shape[0] ** 0.5

    generator, sae = torch.Generator().manual_seed(0), folder / "sae"
    sae.mkdir(exist_ok=True)
    save_file({"weight": noise(384, 7).T.contiguous(), "bias": noise(7)}, folder / "probe.safetensors")
    weights = {"W_enc": noise(256, 999), "b_enc": noise(999), "b_dec": noise(256), "W_dec": noise(999, 256)}
    save_file(weights, sae / "sae_weights.safetensors")
    (sae / "cfg.json").write_text(json.dumps({"architecture": "standard"}))
    return {"probe": folder / "probe.safetensors", "sae": sae}


def check_operations(running):
    chains = [
        'final:last+logits+cols[" Yes"," No",-1]+softmax',
        "layer.*:image+norm+logits+top5",
        "layer.1:image+head[sae]+max+top64",
        "layer.1:all+cols[..100]+l2",
        "layer.0:image:mean+norm+logits+logsoftmax+cols[-40..]",
        "layer.0:all:max+norm+logits+top9+cols[4,0,2]+softmax",
        "layer.0:text+norm+logits+softmax+mean+top3",
        "final:last_step+logits",
        "final:generated+logits+top4+sum",
        "final:generated+logits+softmax+mean",
        "layer.1:image+norm+logits+softmax+max",
        "layer.1.mlp_act:all+head[probe]+top2",
        "layer.1.mlp_act:all+head[probe]+mean+softmax",
        "layer.1.k:-9..+top6+top3",
        "layer.1.q:text/..9+sum",
        "projector:sample7+norm+logits+top2",
    ]
    taps = [f"t{n}={chain}" for n, chain in enumerate(chains)]
    running.check(ask(taps, CAT, max_new_tokens=4), ask(taps, DOG, prompt="And this?"), ask(taps))


def check_logprobs_and_attention(running):
    whole = ["logprob:all", "layer.1.attention[all]:all", "layer.0.attention[image]:text+mean"]
    whole += ["logprob:text/before", "layer.1.attention[text,each]:sample40+heads[1,2]"]
    late = [
        "logprob:answer:mean",
        "final:answer/before+logits+top1",
        "logprob:generated",
        "logprob:last_step",
        "layer.1.attention[last]:image",
        "layer.0.attention[generated,each]:-9..",
        "layer.*.attention[generated]:image+sum",
        "layer.0.attention[generated]:all+mean",
        "layer.1.attention[last_step]:-4..",
        "layer.0.attention[answer]:all:max+top2",
    ]
    running.check(ask(whole + late, CAT, max_new_tokens=4), ask(whole + late, answer="No.", max_new_tokens=2))
    running.check(  # These find the image in the cache.
        ask(late, CAT, prompt="Why?", answer="A red cat."),
        *(ask(late, CAT, prompt="What? " * n, max_new_tokens=n) for n in (1, 3)),
    )


def check_edits(running, cases=EDITS, more_taps=()):
    taps = ["layer.0:-3..", "layer.1.mid:last_step", "final:last", "final:generated", "logprob:generated"]
    taps += more_taps
    plain = ask(taps, CAT, max_new_tokens=3)
    edited = [ask(taps, CAT, max_new_tokens=3, edits=edits, tensors=TENSORS) for edits in cases]
    alone = [running.check(request)[0] for request in (edited[-1], plain, *edited)][1:]
    for record in alone[1:]:
        assert (record.features["final_generated"] - alone[0].features["final_generated"]).abs().max() > 0.01
    for record, own in zip(
        running.extract(*edited[::-1], plain, plain), [*alone[::-1], alone[0]], strict=True
    ):
        assert_same(record, own)
