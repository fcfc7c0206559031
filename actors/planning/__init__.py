"""Everything that is decided about a model and its engine before any weights load."""
