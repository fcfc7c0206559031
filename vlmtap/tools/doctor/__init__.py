"""Checks an engine's fast path on the machine at hand, with inputs of its own."""
