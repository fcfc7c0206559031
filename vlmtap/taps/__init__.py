"""The tap language: taps, edits, heads, and the shapes that operations give."""
