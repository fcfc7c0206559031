"""The only code that imports vLLM or touches its private attributes."""
