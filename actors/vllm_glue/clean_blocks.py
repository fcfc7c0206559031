"""Has vLLM zero each block of the KV cache as it hands it out.

Attention kernels give the unused end of a block a weight of zero, which does not hide a NaN that an earlier
request left there.
"""

from vllm.v1.kv_cache_interface import KVCacheConfig


def install() -> None:
    """For the scheduler's process and for each rank."""
    KVCacheConfig.needs_kv_cache_zeroing = True
