"""Reads token rows in random order.

Ranges of row groups are permuted, divided among ranks and workers, and mixed in a shuffle buffer.
"""
