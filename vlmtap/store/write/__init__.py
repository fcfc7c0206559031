"""Writes a store, so that each row is stored exactly once."""
