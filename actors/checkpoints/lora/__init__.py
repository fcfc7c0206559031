"""Merges LoRA adapters into their base models."""
