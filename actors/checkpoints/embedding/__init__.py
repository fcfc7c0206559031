"""Reads the prompt and the pooling that an embedding checkpoint's authors define."""
