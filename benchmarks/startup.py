"""Wall time to store a vector for each of four photos, from a new process: vlmtap against transformers."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import vlmtap
from benchmarks.speed.inputs import PHOTOS, SMOLVLM

_PREAMBLE = "import glob, sys, numpy\nmodel, files = sys.argv[1], sorted(glob.glob(sys.argv[2] + '/*.jpg'))"
_TRANSFORMERS = """
import PIL.Image, torch, transformers
processor = transformers.AutoProcessor.from_pretrained(model)
network = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
content = [{"type": "image"}, {"type": "text", "text": "What is the content of this image?"}]
text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
vectors = []
for file in files:
    images = [PIL.Image.open(file)]
    inputs = processor(text=text, images=images, do_image_splitting=False, return_tensors="pt")
    with torch.inference_mode():
        vectors.append(network(**inputs).last_hidden_state[0, -1])
numpy.save(sys.argv[3], numpy.stack(vectors))
"""
_LOAD = """
import vlmtap
with vlmtap.load(model, dtype="float32", processor_args={"do_image_splitting": False}) as engine:
    vectors = [record.features["final_last"] for record in engine.map(files)]
numpy.save(sys.argv[3], numpy.stack(vectors))
"""


def seconds(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def one_round(folder: Path) -> dict[str, float]:
    """Time each way, and check that all three store the same vectors."""
    times = {
        name: seconds("-c", _PREAMBLE + script, SMOLVLM, PHOTOS, folder / name)
        for name, script in (("transformers", _TRANSFORMERS), ("load", _LOAD))
    }
    flags = "--model", SMOLVLM, "--dtype", "float32", "--processor-arg", "do_image_splitting=false"
    times["job"] = seconds("-m", "vlmtap", "extract", PHOTOS, folder / "job", *flags)
    ids, stored = vlmtap.open(folder / "job").matrix("final_last")
    for vectors in (np.load(folder / "load.npy"), stored.numpy()[np.argsort(ids)]):
        np.testing.assert_allclose(vectors, np.load(folder / "transformers.npy"), atol=1e-2)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = []
    for _ in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(one_round(Path(folder)))
    for name in rounds[0]:
        ratio = statistics.median(times[name] / times["transformers"] for times in rounds)
        print(f"{name}: {statistics.median(times[name] for times in rounds):.1f} s, {ratio:.2f} times")


if __name__ == "__main__":
    main()
