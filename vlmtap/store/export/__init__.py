"""Exports a store's features in other formats."""
