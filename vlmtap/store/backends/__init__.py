"""Where a store's files are kept: in a folder, or under an S3 prefix."""
