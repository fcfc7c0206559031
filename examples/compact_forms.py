"""Compare the compact columns of a store with its column `float32`, and print a Markdown table.

Each page in turn is the query, in float32, and the other pages are ranked by MaxSim.
Run: python examples/compact_forms.py build/pdf_search/index
"""

import sys
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import torch

import vlmtap

TOP = 10


def best_pages(queries: list[torch.Tensor], pages: list[torch.Tensor]) -> list[set[int]]:
    scores = torch.tensor([[(query @ page.float().T).amax(1).sum() for page in pages] for query in queries])
    return [set(row) for row in scores.fill_diagonal_(-torch.inf).topk(TOP).indices.tolist()]


def column_bytes(folder: Path) -> Counter[str]:
    sizes = Counter[str]()
    for shard in map(pq.read_metadata, folder.glob("part-*.parquet")):
        for group in map(shard.row_group, range(shard.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                sizes[chunk.path_in_schema] += chunk.total_compressed_size
    return sizes


def main(folder: Path) -> None:
    store, sizes = vlmtap.open(folder), column_bytes(folder)
    records = list(store)
    queries = [record.features["float32"] for record in records]
    exact = best_pages(queries, queries)
    print("| Column | Bytes a page | Bytes ÷ float32 | Share of the float32 top ten |\n|---|---|---|---|")
    for name in store.columns:
        found = best_pages(queries, [record.features[name] for record in records])
        kept = sum(len(one & other) for one, other in zip(exact, found, strict=True)) / (TOP * len(records))
        size = sizes[name]
        print(f"| `{name}` | {size / len(records):,.0f} | {size / sizes['float32']:.3f} | {kept:.0%} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
