"""Checks a checkpoint's tensors against the model that its config describes.

vLLM refuses most names that it does not know. But if a linear layer, an embedding or a head gets no weights,
it runs on uninitialised memory. It also silently truncates a tensor that is too large.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from vlmtap.actors.checkpoints.fingerprint import QUANTISATION_FILES, loaded_weights
from vlmtap.actors.checkpoints.meta_model import MetaModel, is_quantised, model_class
from vlmtap.actors.checkpoints.source import ModelSource
from vlmtap.actors.checkpoints.weight_files import BUFFERS, read_shapes, read_tensor, shard_path
from vlmtap.errors import UsageError

_DOWNLOADS_AT_ONCE = 8
_FEED_NO_POINT = r"vision_tower\.(head|post_layernorm)\."
_OTHER_LAYOUTS = ("params.json", *QUANTISATION_FILES)
_KNOWN_QUANTISATION = ("awq", "gptq", "fp8", "compressed-tensors")
_PACKED_WEIGHT = re.compile(r"\.(qweight|weight_packed)$")
_OWN_LOADING = ("download_dir", "ignore_patterns")

Places = list[tuple[Path, str]]
"""The files that hold one weight, and its key in each."""


def uses_default_loader(engine_args: dict[str, Any]) -> bool:
    """Whether vLLM reads the files that `check_weights` reads."""
    plain = str(engine_args.get("load_format", "auto")).lower() in ("auto", "hf", "safetensors")
    return plain and not any(map(engine_args.get, _OWN_LOADING))


def check_weights(source: ModelSource, needs_head: bool) -> str | None:
    """Refuse weights that are missing, misshapen or saved with two values, and warn of unused ones.

    Return the reason why the output head is unusable, or None if it is fine.
    """
    if not (paths := _weight_files(source)):
        return None
    try:
        meta_model = MetaModel(
            AutoConfig.from_pretrained(source.name, revision=source.commit, trust_remote_code=False)
        )
    except ImportError as error:  # transformers may need a library for this model that vLLM does not.
        _warn(f"The weights of {source.name} are NOT checked for completeness: {error}")
        return None
    if not is_quantised(source.json("config.json")):
        places, rearranged = _place(source, meta_model, paths)
    elif (present := _quantised_weights(meta_model, paths)) is not None:
        places, rearranged = {}, present
    else:
        return None
    for name, found in places.items():
        if _differ(found):
            files = " and ".join(path.name for path, _ in found)
            raise UsageError(f"{source.name!r} has two values of {name}, in {files}; remove the stale one")

    model = meta_model.model
    optional = [_FEED_NO_POINT, *(model._keys_to_ignore_on_load_missing or ())]
    # Of two tied weights, vLLM can do without only the later one.
    missing = [name for name, _ in model.named_parameters() if name not in places and name not in rearranged]
    missing = [name for name in missing if not _matches(optional, name)]
    head = next((name for name in meta_model.tensors if name.endswith("lm_head.weight")), "")
    if lacking := [name for name in missing if name != head]:
        more = f" and {len(lacking) - 1} more weights" if len(lacking) > 1 else ""
        raise UsageError(
            f"{source.name!r} lacks {lacking[0]}{more}; download it again, or save the whole model with "
            "save_pretrained(), after merge_and_unload() if it has an adapter"
        )

    tied = places.get(head, []) + places.get(meta_model.twins.get(head, ""), [])
    if head in missing:
        fault = f"{source.name!r} lacks {head}; save the model with its head"
    elif tied and tied[0][0].suffix != ".safetensors" and _differ(tied):  # In safetensors, vLLM notices.
        fault = f"{source.name!r} has its own {head}, which vLLM would drop; set tie_word_embeddings to false"
    else:
        return None
    fault += ", or ask for no generation, logits or logprob"
    if needs_head:
        raise UsageError(fault)
    return fault


def _weight_files(source: ModelSource) -> list[Path]:
    """Return the files to check. There are none for a layout that transformers lacks, such as Mistral's."""
    config = source.json("config.json")
    if model_class(config) is None or config.get("model_type") not in CONFIG_MAPPING:
        return []
    quantisation = config.get("quantization_config") or {}
    known = quantisation.get("quant_method") in _KNOWN_QUANTISATION and not quantisation.get(
        "sparsity_config"
    )
    if is_quantised(config) and not known:
        return []
    if any(map(source.has, _OTHER_LAYOUTS)):
        return []
    if source.commit is None:
        return loaded_weights(source.name)
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        names = source.shard_names() if source.has_weights() else []
        return list(pool.map(lambda name: shard_path(source, name), names))


def _place(
    source: ModelSource, meta_model: MetaModel, paths: list[Path]
) -> tuple[dict[str, Places], set[str]]:
    """Return the location of each weight, and the weights that transformers builds from other tensors."""
    places: dict[str, Places] = defaultdict(list)
    rearranged: set[str] = set()
    unused = []
    ignored = meta_model.model._keys_to_ignore_on_load_unexpected or ()
    for path in paths:
        for key, shape in read_shapes(path).items():
            if name := meta_model.name(key):
                places[name].append((path, key))
                needed = list(meta_model.tensors[name].shape)
                if [size for size in shape if size != 1] != [size for size in needed if size != 1]:
                    raise UsageError(
                        f"{key} of {source.name!r} is {shape}, and its config.json makes it {needed}; "
                        "save the weights and the config from one model"
                    )
            elif built := meta_model.rearranged_into(key):
                rearranged.update(built)
            elif not key.endswith(BUFFERS) and not _matches(ignored, key):
                unused.append(key)
    if unused:
        _warn(f"{len(unused)} tensors of {source.name}, such as {unused[0]}, have no place in its model")
    return dict(places), rearranged


def _quantised_weights(meta_model: MetaModel, paths: list[Path]) -> set[str] | None:
    """Return the names of a quantised checkpoint's weights, or None if modules were split or fused."""
    present: set[str] = set()
    ignored = meta_model.model._keys_to_ignore_on_load_unexpected or ()
    for key in (_PACKED_WEIGHT.sub(".weight", key) for path in paths for key in read_shapes(path)):
        found = [name] if (name := meta_model.name(key)) else meta_model.rearranged_into(key)
        if not found and key.endswith(".weight") and not _matches(ignored, key):
            return None
        present.update(found)
    return present


def _differ(places: Places) -> bool:
    return any(not torch.equal(read_tensor(*places[0]), read_tensor(*other)) for other in places[1:])


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _warn(text: str) -> None:
    logging.getLogger(__name__).warning(text)
