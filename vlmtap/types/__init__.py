"""The types that every process shares: requests, records, settings and a model's catalog."""
