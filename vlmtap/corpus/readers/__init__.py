"""One reader for each file format. A reader yields rows with the file's own columns and values."""
