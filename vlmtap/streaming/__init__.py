"""Runs a corpus through a service or a loaded engine, straight into a training loop.

`corpus_rows` orders an epoch's rows, `partition` divides them among ranks and DataLoader workers, `runner`
turns them into records, and `token_batches` shuffles the records' tokens. `dataset` joins these steps.
"""
