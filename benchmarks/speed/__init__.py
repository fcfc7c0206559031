"""vlmtap against its peers. Run `python -m benchmarks.speed --help` from the repository."""
