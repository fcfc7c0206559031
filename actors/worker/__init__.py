"""A rank's side of capture. It needs only torch."""
