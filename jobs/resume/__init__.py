"""Resumes a job: finds the rows that are missing or have changed, and checks that the store can take them."""
