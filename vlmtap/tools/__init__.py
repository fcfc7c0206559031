"""What the `doctor` and `search` commands do."""
