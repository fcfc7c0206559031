"""From a request to token ids, pixels and their layout."""
