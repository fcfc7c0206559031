"""Converts rows, as a reader yields them, into the one schema that jobs use."""
