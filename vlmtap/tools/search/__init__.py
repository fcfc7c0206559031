"""Exact search of a store's column by cosine or MaxSim, for `vlmtap search`."""
