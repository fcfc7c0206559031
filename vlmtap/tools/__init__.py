"""The implementations of the `doctor` and `search` commands."""
