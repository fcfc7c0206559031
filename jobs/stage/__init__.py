"""`vlmtap.transform`: engines as a stage of the caller's own Ray Data pipeline."""
