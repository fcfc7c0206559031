"""`vlmtap doctor`, which checks an engine's fast path on this machine with generated inputs."""
