"""The files of a store: its manifest, shards, index, failures and leases."""
