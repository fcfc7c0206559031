"""Reads a store as records, matrices, tables and datasets."""
