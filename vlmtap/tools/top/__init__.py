"""Draws a latent's strongest examples, with the patches in which it fires lit."""
