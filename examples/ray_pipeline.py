"""vlmtap as one stage of a Ray Data pipeline. Run: python examples/ray_pipeline.py"""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import ray
from ray.data.expressions import col

import vlmtap

WORK = Path("build/ray_pipeline")
PHOTOS = Path(__file__).parent / "photos"
SETTINGS = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "processor_args": {"do_image_splitting": False},
    "taps": ["last=final:last", "pooled=layer.12:image:mean"],
}


def write_photos(file: Path) -> None:
    rows = [
        {
            "id": photo.stem,
            "image": photo.read_bytes(),
            "split": "test" if photo.stem == "rocket" else "train",
        }
        for photo in sorted(PHOTOS.glob("*.jpg"))
    ]
    pq.write_table(pa.Table.from_pylist(rows), file)


def run(source: Path, output: Path, **settings: object) -> None:
    photos = ray.data.read_parquet(str(source)).filter(expr=col("split") == "train")
    features = vlmtap.transform(photos, **settings)
    features.drop_columns(["image"]).write_parquet(str(output))


def main() -> None:
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    source, output = WORK.absolute() / "photos.parquet", WORK.absolute() / "features"
    write_photos(source)
    run(source, output, **SETTINGS)
    for row in pq.read_table(output).to_pylist():
        print(row["id"], row["error"] or f"{len(row['last'])} and {len(row['pooled'])} features")


if __name__ == "__main__":
    main()
