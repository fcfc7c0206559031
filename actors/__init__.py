"""The code that runs inside an engine: its replica, its preparers and its ranks."""
