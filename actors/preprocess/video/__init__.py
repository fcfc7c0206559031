"""Decodes a video and chooses the frames that the model sees."""
