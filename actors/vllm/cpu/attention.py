"""Attention over vLLM's paged KV cache, with PyTorch's own kernel."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch.nn.functional import embedding_bag, scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, AttentionType
from vllm.v1.kv_cache_layout import KVCacheLayout

from vlmtap.errors import UsageError

_DECODE_KEYS = 16384
"""Requests that add one token each are attended together, up to so many keys with their padding."""
_GATHERED_BYTES = 1 << 21
"""If their keys and values take more, copying them out of the cache costs more than attending to them."""


@dataclass
class RequestGroup:
    """Requests of one step that have equally many new tokens, and are attended in one call."""

    rows: slice
    """Where their tokens are in the batch."""
    lengths: list[int]
    """Of each request, with its new tokens."""
    blocks: torch.Tensor
    """`[requests, blocks]`. Block 0, which holds zeros, pads the shorter ones."""
    images: list[list[tuple[int, int]]]
    """For each request, the first and last position of each run of tokens that attend both ways."""
    masks: dict[object, torch.Tensor | None] = field(default_factory=dict)
    """What `mask` gave an earlier layer."""
    patterns: dict[object, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """What `cache_rows` gave an earlier layer."""

    @property
    def queries(self) -> int:
        return (self.rows.stop - self.rows.start) // len(self.lengths)

    def mask(self, window: int | None, two_way: bool, images_in_window: bool) -> torch.Tensor | None:
        """`[requests, 1, queries, keys]`: the keys that each query sees, or None if plainly causal."""
        if (kind := (window, two_way, images_in_window)) not in self.masks:
            longest = max(self.lengths)
            whole_prompts = min(self.lengths) == longest and self.queries in (1, longest)
            plain = whole_prompts and (window or longest) >= longest and not (two_way and any(self.images))
            self.masks[kind] = None if plain else self.visible(*kind)
        return self.masks[kind]

    def cache_rows(self, cache: torch.Tensor, heads: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Where each request's heads find their keys and values, with `cache` as rows of a head's size.

        The keys' rows are the columns of a sparse matrix, and the values' rows a dense one.
        """
        if (kind := (cache.shape, heads)) not in self.patterns:
            blocks, block_size, kv_heads, _ = cache.shape
            longest = max(self.lengths)
            slots = (self.blocks[..., None].long() * block_size + torch.arange(block_size)).flatten(1)
            shared = torch.arange(heads) // (heads // kv_heads)
            keys = 2 * (slots[:, None, :longest] * kv_heads + shared[:, None]).flatten(0, 1)
            starts = torch.arange(len(keys) + 1) * longest
            size = len(keys), 2 * blocks * block_size * kv_heads
            pattern = torch.sparse_csr_tensor(
                starts, keys.flatten(), torch.zeros(keys.numel()), size, check_invariants=False
            )
            self.patterns[kind] = pattern, keys + 1
        return self.patterns[kind]

    def visible(self, window: int | None, two_way: bool, images_in_window: bool) -> torch.Tensor:
        keys = torch.arange(max(self.lengths))
        queries = (torch.tensor(self.lengths)[:, None] - self.queries + torch.arange(self.queries))[..., None]
        in_window = keys > queries - (window or len(keys))
        visible = (keys <= queries) & in_window
        for request, spans in enumerate(self.images if two_way else ()):
            for first, last in spans:
                asking = (first <= queries[request]) & (queries[request] <= last)
                same_image = asking & (first <= keys) & (keys <= min(last, self.lengths[request] - 1))
                visible[request] |= same_image & in_window[request] if images_in_window else same_image
        return visible[:, None]


class TorchAttentionBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        windows = [layers[name].impl.sliding_window for name in layer_names]
        self._window = max(windows) if all(windows) else None

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        step, block_size = common_attn_metadata, self.kv_cache_spec.block_size
        if step.causal is not True:
            raise UsageError("this model attends both ways over its whole prompt; run it on a GPU")
        starts, lengths = step.query_start_loc.tolist(), step.seq_lens.tolist()
        groups = []
        for members in _grouped(starts, lengths):
            own = lengths[members.start : members.stop]
            blocks = step.block_table_tensor[members.start : members.stop, : -(-max(own) // block_size)]
            # Past its own blocks, a row of the table holds those of another request.
            firsts, ends = torch.arange(blocks.shape[1]) * block_size, torch.tensor(own)[:, None]
            held = firsts < ends
            if self._window:  # So it does behind the window.
                queries = starts[members.start + 1] - starts[members.start]
                held &= firsts + block_size > ends - queries - self._window + 1
            images = [(step.mm_req_doc_ranges or {}).get(request, []) for request in members]
            rows = slice(starts[members.start], starts[members.stop])
            groups.append(RequestGroup(rows, own, blocks * held, images))
        return groups


def _grouped(starts: list[int], lengths: list[int]) -> list[range]:
    """Runs of requests with one new token each, and every other request alone."""
    groups: list[range] = []
    for request in range(len(lengths)):
        if starts[request + 1] == starts[request]:  # Padding.
            continue
        first = groups[-1].start if groups else request
        count = request + 1 - first
        all_decode = starts[request + 1] - starts[first] == count
        if groups and all_decode and count * max(lengths[first : request + 1]) <= _DECODE_KEYS:
            groups[-1] = range(first, request + 1)
        else:
            groups.append(range(request, request + 1))
    return groups


def _cached_as_they_are(layer: Any, key: torch.Tensor | None, cache: torch.Tensor) -> bool:
    """Whether the cache holds this step's keys unchanged, so that a whole prompt need not read them back."""
    return key is not None and key.dtype == cache.dtype and layer.kv_sharing_target_layer_name is None


def _scores(queries: torch.Tensor, rows: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Multiply float32 queries by the `rows` that `keys`, `[requests, KV heads, tokens]`, names.

    One request's keys at a time stay in the processor's cache between the copy and their use.
    """
    scores = []
    for heads, own in zip(queries.unflatten(1, (keys.shape[1], -1)), keys, strict=True):
        scores.append(heads @ rows.index_select(0, own.flatten()).unflatten(0, own.shape).float().mT)
    return torch.stack(scores)


class TorchAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None or sinks is not None or attn_type != AttentionType.DECODER:
            raise UsageError("on a CPU, attention has no ALiBi, sinks or encoder; run this model on a GPU")
        if kv_cache_dtype not in TorchAttentionBackend.supported_kv_cache_dtypes:
            raise UsageError(f"on a CPU, the KV cache cannot be {kv_cache_dtype}; drop kv_cache_dtype")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.logits_soft_cap, self.sliding_window = scale, logits_soft_cap, sliding_window
        self.kv_cache_dtype = kv_cache_dtype

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slots: torch.Tensor
    ) -> None:
        """`kv_cache` is `[blocks, KV heads, block size, 2 * head size]`. A padding token's slot is -1."""
        rows = torch.cat([key, value], dim=-1)[: len(slots)].to(kv_cache.dtype)
        if slots[-1] < 0:
            rows, slots = rows[slots >= 0], slots[slots >= 0]
        kv_cache.transpose(1, 2)[slots // kv_cache.shape[2], slots % kv_cache.shape[2]] = rows

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: list[RequestGroup] | None,
        output: torch.Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> torch.Tensor:
        """`query` and `output` are `[tokens, heads, head size]`."""
        output[attn_metadata[-1].rows.stop if attn_metadata else 0 :] = 0
        masking = self.sliding_window, layer.use_mm_prefix, layer.mm_prefix_clamp_sliding_window
        cache = kv_cache.transpose(1, 2) if attn_metadata else kv_cache  # A profiling run has none.
        for group in attn_metadata or ():
            mask = group.visible(*masking) if self.logits_soft_cap else group.mask(*masking)
            queries, results = query[group.rows], output[group.rows]
            gathered_bytes = group.blocks.numel() * cache[0].nbytes
            if group.lengths == [len(queries)] and _cached_as_they_are(layer, key, cache):
                keys, values = (rows[None, group.rows].transpose(1, 2).contiguous() for rows in (key, value))
                results.copy_(self._attend_rows(queries, keys, values, mask))
            elif group.queries > 1 or gathered_bytes <= _GATHERED_BYTES:
                results.copy_(self._attend_gathered(queries, cache, group.blocks, max(group.lengths), mask))
            elif self._reads_in_place(cache, queries, results):
                results.copy_(self._attend_in_place(queries, cache, group, mask))
            else:  # One request's keys stay in the processor's cache between the copy and their use.
                for at, length in enumerate(group.lengths):
                    one = slice(at, at + 1)
                    seen = None if mask is None else mask[one, ..., :length]
                    results[one] = self._attend_gathered(queries[one], cache, group.blocks[one], length, seen)
        return output

    def _reads_in_place(self, cache: torch.Tensor, queries: torch.Tensor, results: torch.Tensor) -> bool:
        plain = not self.logits_soft_cap and queries.shape == results.shape and cache.is_contiguous()
        return plain and queries.dtype == cache.dtype

    def _attend_in_place(
        self, queries: torch.Tensor, cache: torch.Tensor, group: RequestGroup, mask: torch.Tensor | None
    ) -> torch.Tensor:
        """Attend with one query a request, and read each value where it lies in the cache."""
        rows, (pattern, values) = cache.view(-1, self.head_size), group.cache_rows(cache, self.num_heads)
        scaled = queries.float() * self.scale
        if rows.dtype == torch.float32:  # The sparse product takes no other.
            scores = torch.sparse.sampled_addmm(pattern, scaled.flatten(0, 1), rows.T, beta=0).values()
        else:
            keys = pattern.col_indices().view(len(queries), self.num_kv_heads, -1, values.shape[1])
            scores = _scores(scaled, rows, keys[:, :, 0])
        scores = scores.view(len(queries), self.num_heads, -1)
        if mask is not None:
            scores = scores.masked_fill(~mask[:, 0], -torch.inf)
        weights = scores.softmax(-1).flatten(0, 1).to(rows.dtype)
        return embedding_bag(values, rows, mode="sum", per_sample_weights=weights).view_as(queries)

    def _attend_gathered(
        self,
        queries: torch.Tensor,
        cache: torch.Tensor,
        blocks: torch.Tensor,
        length: int,
        mask: torch.Tensor | None,
    ) -> torch.Tensor:
        """Copy the requests' blocks out of the cache, and attend to their first `length` tokens."""
        cached = cache.index_select(0, blocks.flatten()).to(queries.dtype)
        cached = cached.view(len(blocks), -1, *cached.shape[2:])[:, :length].transpose(1, 2)
        return self._attend_rows(queries, cached[..., : self.head_size], cached[..., self.head_size :], mask)

    def _attend_rows(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        """`queries` are rows of the batch. The others are `[requests, KV heads, tokens, head size]`."""
        queries = queries.unflatten(0, (len(keys), -1)).transpose(1, 2)
        if self.logits_soft_cap:
            assert mask is not None
            return self._attend_with_cap(queries, keys, values, mask).transpose(1, 2).flatten(0, 1)
        return self._attend(queries, keys, values, mask).transpose(1, 2).flatten(0, 1)

    def _attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        """All are `[requests, heads, tokens, head size]`."""
        requests, heads, count, _ = queries.shape
        if count > 1:
            return scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=mask is None, scale=self.scale, enable_gqa=True
            )
        # The heads that share a KV head stand in for its queries, so that its keys are read once.
        shared = queries.reshape(requests, self.num_kv_heads, -1, self.head_size)
        result = scaled_dot_product_attention(shared, keys, values, mask, scale=self.scale)
        return result.reshape(requests, heads, 1, -1)

    def _attend_with_cap(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor
    ) -> torch.Tensor:
        assert self.logits_soft_cap
        grouped = queries.float().unflatten(1, (self.num_kv_heads, -1))
        scores = grouped @ keys.float().mT[:, :, None] * (self.scale / self.logits_soft_cap)
        weights = scores.tanh_().mul_(self.logits_soft_cap).masked_fill_(~visible[:, None], -torch.inf)
        return (weights.softmax(-1) @ values.float()[:, :, None]).flatten(1, 2)


class TorchAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[TorchAttentionBuilder]:
        return TorchAttentionBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBNHC,)  # Token by token, so that a request's blocks join into its keys.

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
