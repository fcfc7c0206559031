"""Reads bytes from files, object stores and URLs, and decodes images, for corpora and stores."""
