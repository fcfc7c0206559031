"""Runs a request in transformers, and returns a record of the same form as the engine's."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from vlmtap.errors import BadRequestError, UsageError
from vlmtap.taps.heads import read_head
from vlmtap.taps.parser import Box, Match, Tap
from vlmtap.types.catalog import LOGPROB, BoundEdit, BoundTap
from vlmtap.types.record import Record
from vlmtap.types.request import Request
from vlmtap.types.settings import DType
from vlmtap.verify.adapter import attach_adapter, attaches_adapter
from vlmtap.verify.edits import Change, changing, plan_changes
from vlmtap.verify.forward import ForwardPass, hooks_for
from vlmtap.verify.hooks import recording
from vlmtap.verify.operations import ReferenceOps
from vlmtap.verify.patch_centres import patch_centres, rows_in_box
from vlmtap.verify.prompts import PromptEncoder, open_image
from vlmtap.verify.replay import Replay, engine_rows, head_input, storage_input
from vlmtap.verify.selection import select
from vlmtap.verify.storage_ops import apply_storage_ops
from vlmtap.verify.text_matches import matching_tokens

_CACHED_PASSES = 32
_SAMPLING_SETTINGS = ("repetition_penalty", "min_new_tokens", "suppress_tokens")


def model_class(checkpoint: str, revision: str | None = None) -> Any:
    """The transformers class that the checkpoint names. Reads only its config."""
    config, _ = transformers.PreTrainedConfig.get_config_dict(checkpoint, revision=revision)
    # Not by `model_type`: Tarsier's says llava, and would load as a different model.
    name = (config.get("architectures") or ["this architecture"])[0]
    if not hasattr(transformers, name):
        raise UsageError(
            f"transformers {transformers.__version__} does not implement {name}, so there is nothing to "
            "compare this model with"
        )
    quantised = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
    # transformers runs this one format on a CPU, with a package that vLLM brings.
    if quantised and (method := quantised.get("quant_method")) != "compressed-tensors":
        raise UsageError(
            f"transformers cannot run a checkpoint that is quantised with {method} in float32; verify the "
            "checkpoint that it was made from, and run `vlmtap doctor` on this one"
        )
    return getattr(transformers, name)


def float32_bytes(checkpoint: str, revision: str | None = None) -> int:
    """The memory that the reference's weights take. Reads only the checkpoint's config."""
    config = transformers.AutoConfig.from_pretrained(checkpoint, revision=revision, trust_remote_code=False)
    with torch.device("meta"):
        return torch.float32.itemsize * model_class(checkpoint, revision)(config).num_parameters()


class Reference:
    """A transformers model on the CPU that computes the same taps as an engine."""

    def __init__(
        self,
        checkpoint: str,
        dtype: DType | torch.dtype,
        processor_args: Mapping[str, Any] | None = None,
        revision: str | None = None,
        heads: Mapping[str, Any] | None = None,
        identity: Mapping[str, Any] | None = None,
    ) -> None:
        """Load the model.

        If the engine's `identity` names an adapter, load its base and attach it unmerged.
        """
        checkpoint, identity = str(checkpoint), identity or {}
        attaches = attaches_adapter(identity, checkpoint)
        base, commit = (identity["model"], identity["revision"]) if attaches else (checkpoint, revision)
        self.model, loading = model_class(checkpoint, revision).from_pretrained(
            base, dtype=dtype, revision=commit, output_loading_info=True
        )
        # transformers fills missing weights with noise. A tower's pooling head feeds no point, and the
        # engine refuses what reads an output head that is missing.
        if missing := sorted(key for key in loading["missing_keys"] if "head." not in key):
            raise UsageError(f"transformers finds no {missing[0]} in {checkpoint}, so it cannot be the judge")
        if attaches:
            attach_adapter(self.model, identity, checkpoint)
        self.processor = transformers.AutoProcessor.from_pretrained(
            checkpoint, revision=revision, trust_remote_code=False
        )
        self._processor_args = dict(processor_args or {})
        self._encoder = PromptEncoder(self.processor, self._processor_args)
        self._end_tokens = self.model.generation_config.eos_token_id or self._encoder.tokenizer.eos_token_id
        # These settings could forbid a forced token, so they apply only to free generation.
        own = self.model.generation_config
        self._sampling_settings = {
            name: value for name in _SAMPLING_SETTINGS if (value := getattr(own, name)) is not None
        }
        self.model.generation_config = transformers.GenerationConfig()
        loaded = {name: read_head(name, str(path)) for name, path in (heads or {}).items()}
        self._operations = ReferenceOps(self.model, self._encoder.tokenizer, loaded)
        self._passes: dict[str, ForwardPass] = {}

    @torch.no_grad()
    def extract(
        self,
        request: Request,
        taps: Sequence[BoundTap],
        output_token_ids: list[int] | None = None,
        edits: Sequence[BoundEdit] = (),
        engine: Record | None = None,
    ) -> Replay:
        """Compute the taps, generating greedily or else forcing `output_token_ids`.

        `engine` is the record that is being checked. If it is given, each `+head` starts from the engine's
        rows (see `head_input`), and the reference's values are looked up at the engine's top-k indices.
        """
        recipe = next((bound.recipe for bound in taps if bound.recipe), None)
        self._encoder.follow(recipe, role := recipe.role(request) if recipe else None)
        if recipe and role:
            request = replace(request, prompt=recipe.prompt(request, role, self._encoder.tokenizer))
        hooks = {name for bound in taps for name in hooks_for(bound.point)}
        seed, changes = f"{request.sampling.seed}:{request.id}", []
        places = [*(bound.tap for bound in taps), *(one.edit.place for one in edits)]
        found = self._find(request, places)
        if edits:
            plain = self._cached_pass(request, {name for one in edits for name in hooks_for(one.point)}, [])
            plain = replace(plain, found=found)
            changes = plan_changes(edits, request, plain, seed, self._operations.heads)
        done = replace(self._cached_pass(request, hooks, output_token_ids, changes), found=found)
        features, positions, indices, ranked = {}, {}, {}, {}
        for bound in taps:
            name, point = bound.column.name, bound.point
            rows = done.scored_rows(self._operations.logits) if point.name == LOGPROB else done.rows(point)
            kept = select(rows, bound.tap.selections, seed)
            if point.is_attention:
                queries = select(rows, bound.tap.queries, seed)
                values = done.attention(point, queries, kept, bound.tap.each_query)
                kept *= len(queries) if bound.tap.each_query else bool(queries)
            else:
                values = rows.values[kept]
            selected = engine_rows(engine, head_input(bound.tap), values) if engine else values
            features[name], picked = self._operations.apply(bound, selected)
            if bound.tap.storage_ops and (result := features[name]) is not None:
                result = engine_rows(engine, storage_input(bound.column), result) if engine else result
                features[name], kept = apply_storage_ops(bound.tap, result, kept)
            if picked is not None:
                indices[name] = picked.columns.int()
                claimed = engine.indices.get(name) if engine else None
                if claimed is not None and claimed.shape == picked.columns.shape:
                    ranked[name] = picked.values_at(claimed), picked.values_at(picked.columns)
            if not bound.tap.one_row:
                positions[name] = torch.tensor(kept, dtype=torch.int32)
        text = self._encoder.tokenizer.decode(done.output_ids, skip_special_tokens=True)
        for stop in request.sampling.stop:
            text = text.partition(stop)[0]
        return Replay(
            id=request.id,
            columns={bound.column.name: bound.column for bound in taps},
            features=features,
            positions=positions,
            patches={},
            prompt_token_ids=list(done.prompt_ids),
            output_token_ids=list(done.output_ids),
            output_text=text,
            meta=request.meta,
            indices=indices,
            ranked=ranked,
        )

    def _find(self, request: Request, places: Sequence[Tap]) -> dict[str, dict[str, set[int]]]:
        """Find the rows of each `match` and `box`, as `ForwardPass.found` holds them."""
        selections = {one for place in places for one in (*place.selections, *place.queries)}
        matches = [one for one in selections if isinstance(one, Match)]
        boxes = [one for one in selections if isinstance(one, Box)]
        if not (matches or boxes):
            return {}
        measures = bool(boxes and request.images)
        done = self._cached_pass(request, {"vision.0", "projector"} if measures else set(), [])
        centres = dict.fromkeys(("vision", "projector", "image_embeds"), torch.empty(0, 2))
        if measures:
            images = [open_image(image) for image in request.images]
            inputs, _ = self._encoder.encode(request.prompt, images)
            recipe = self._encoder.recipe
            arguments = (recipe.processor_args if recipe else {}) | self._processor_args
            centres = patch_centres(done, inputs, images, self.processor, arguments)
        image = done.image_positions()
        centres["tokens"] = torch.full((len(done.prompt_ids), 2), torch.nan, dtype=torch.float64)
        if measures:
            centres["tokens"][image] = centres["image_embeds"]
        found = {space: {str(box): rows_in_box(box, xy) for box in boxes} for space, xy in centres.items()}
        for match in matches:
            tokens = matching_tokens(match.text, done.prompt_ids, set(image), self._encoder.tokenizer)
            found["tokens"][str(match)] = tokens
        return found

    def _cached_pass(
        self, request: Request, hooks: set[str], forced: list[int] | None, changes: Sequence[Change] = ()
    ) -> ForwardPass:
        """Run the request, or reuse an earlier run of the same input that recorded all of `hooks`."""
        images = [open_image(image) for image in request.images]
        if changes or request.video or self._encoder.recipe:
            return self._run(request, images, hooks, forced, changes)
        digests = [(image.size, hashlib.sha256(image.tobytes()).digest()) for image in images]
        key = repr((request.prompt, digests, request.sampling if forced is None else forced))
        done = self._passes.pop(key, None)
        # Only the points asked for are kept: all those of a 7B model would take gigabytes.
        if done is None or not hooks <= done.calls.keys():
            done = self._run(request, images, hooks.union(done.calls if done else ()), forced)
        self._passes[key] = done
        if len(self._passes) > _CACHED_PASSES:
            del self._passes[next(iter(self._passes))]
        return done

    def _run(
        self,
        request: Request,
        images: list[Any],
        hooks: set[str],
        forced: list[int] | None,
        changes: Sequence[Change] = (),
    ) -> ForwardPass:
        inputs, answer = self._encoder.encode(request.prompt, images)
        for name in {"pixel_values", "pixel_values_videos"} & inputs.keys():
            inputs[name] = inputs[name].to(self.model.dtype)
        prompt_ids = inputs["input_ids"][0].tolist()
        count = request.sampling.max_new_tokens if forced is None else len(forced)

        options: dict[str, Any] = {}
        if forced:
            options["prefix_allowed_tokens_fn"] = lambda _, ids: [forced[len(ids) - len(prompt_ids)]]
        elif count:
            if request.sampling.temperature:
                raise BadRequestError("the reference decodes greedily; give it the tokens that were sampled")
            options |= {"eos_token_id": self._end_tokens, **self._sampling_settings}
            if request.sampling.stop:
                options |= {"stop_strings": list(request.sampling.stop), "tokenizer": self._encoder.tokenizer}
        with changing(self.model, changes), recording(self.model, hooks) as calls:
            sequence = self.model.generate(**inputs, max_new_tokens=max(count, 1), pad_token_id=0, **options)

        output_ids = sequence[0, len(prompt_ids) :][:count].tolist()
        grids = inputs["image_grid_thw"].tolist() if "image_grid_thw" in inputs else None
        for pairs, *sides in inputs["video_grid_thw"].tolist() if "video_grid_thw" in inputs else ():
            grids = [[1, *sides]] * pairs
        places = inputs.get("image_position_ids")
        unpadded = None if places is None else (places[..., 0].flatten() >= 0).nonzero().flatten().tolist()
        return ForwardPass(self.model, calls, prompt_ids, output_ids, answer, bool(images), grids, unpadded)
