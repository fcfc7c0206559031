"""What is known of a model before its weights load."""
