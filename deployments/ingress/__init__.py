"""The HTTP side of the service. Only `deployment` knows about Ray."""
