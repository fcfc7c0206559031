"""Ray Serve: the engine replica, the HTTP ingress and the application that joins them."""
