"""What runs in workers: capture inside vLLM, model families, and the actor that feeds the service."""
