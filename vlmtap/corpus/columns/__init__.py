"""Decides which column holds the id, the image and the text, and parses their cells."""
