"""The arithmetic of capture and its transport. Nothing here knows vLLM."""
