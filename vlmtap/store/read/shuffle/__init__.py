"""Token rows in random order: stretches of shards are permuted, dealt out, and mixed in a buffer."""
