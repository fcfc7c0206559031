"""What runs in workers, in one folder for each process, and what they know of a model."""
