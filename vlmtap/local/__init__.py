"""An engine in the caller's own process, without Ray."""
