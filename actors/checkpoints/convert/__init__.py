"""Converts checkpoints from their authors' layouts to those that transformers and vLLM load."""
