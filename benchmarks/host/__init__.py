"""What a job costs outside the engine, on models that do next to no arithmetic."""
