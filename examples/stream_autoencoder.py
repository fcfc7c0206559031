"""Trains a top-k sparse autoencoder on features that a service computes as they are needed.

    vlmtap serve --model HuggingFaceTB/SmolVLM-256M-Instruct
    torchrun --nproc-per-node 2 examples/stream_autoencoder.py examples/photos http://127.0.0.1:8000

Kill it at any time. The same command continues from the last checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import vlmtap


class Autoencoder(nn.Module):
    def __init__(self, width: int, latents: int, active: int) -> None:
        super().__init__()
        self.encoder, self.decoder, self.active = nn.Linear(width, latents), nn.Linear(latents, width), active

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        scores = self.encoder(rows)
        values, chosen = scores.topk(self.active)
        return self.decoder(torch.zeros_like(scores).scatter(1, chosen, values.relu()))


def save(path: Path, step: int, model: nn.Module, optimizer: torch.optim.Optimizer, stream: vlmtap.Stream):
    """Write one file with the weights and every rank's place, so that they always belong together."""
    places = [None] * dist.get_world_size()
    dist.all_gather_object(places, stream.state_dict())
    if dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state | {"step": step, "streams": places}, unfinished := path.with_suffix(".part"))
        unfinished.replace(path)


def train(args: argparse.Namespace, device: torch.device) -> None:
    def say(message: str) -> None:
        if dist.get_rank() == 0:
            print(message, flush=True)

    stream = vlmtap.stream(args.corpus, args.url, tap=args.tap, batch_size=args.batch_size, seed=0)
    (column,) = stream.columns.values()
    torch.manual_seed(0)
    model = Autoencoder(column.width, args.latents, args.active).to(device)
    optimizer, step = torch.optim.Adam(model.parameters(), lr=1e-3), 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        stream.load_state_dict(saved["streams"][dist.get_rank()])
        step = saved["step"]
        say(f"Resuming epoch {stream.epoch} after step {step}")
    parallel = DistributedDataParallel(model)
    for epoch in range(stream.epoch, args.epochs):
        stream.set_epoch(epoch)
        for batch in stream:
            # A few tokens have huge norms, and would own the loss.
            rows = nn.functional.layer_norm(batch["features"].to(device).float(), [column.width])
            loss = (parallel(rows) - rows).square().sum() / (args.batch_size * column.width)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0:
                save(args.checkpoint, step, model, optimizer, stream)
                say(f"Step {step}, epoch {epoch}: loss {loss.item():.4f}, {stream.failed} failed rows")
    save(args.checkpoint, step, model, optimizer, stream)
    say(f"Finished after {step} steps; the weights are in {args.checkpoint}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("url")
    parser.add_argument("--tap", default="layer.12:image")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--latents", type=int, default=1024)
    parser.add_argument("--active", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--save-every", type=int, default=5, metavar="STEPS")
    parser.add_argument("--checkpoint", type=Path, default=Path("build/stream_autoencoder/checkpoint.pt"))
    args = parser.parse_args()
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    try:
        train(args, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
