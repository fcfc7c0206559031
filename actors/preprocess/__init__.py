"""Preprocessing: turns a request into token ids, pixel tensors and their layout."""
