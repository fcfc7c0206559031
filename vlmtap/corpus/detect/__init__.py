"""Detects what kind of corpus a path holds, and where its files and images are."""
