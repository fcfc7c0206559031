"""Nearest neighbours on a pooled tap, for `vlmtap search`."""
