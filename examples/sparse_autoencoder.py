"""A small top-k sparse autoencoder on image patches. Run: python examples/sparse_autoencoder.py"""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

import vlmtap

PHOTOS = Path(__file__).parent / "photos"
WORK = Path("build/sparse_autoencoder")


class Autoencoder(nn.Module):
    def __init__(self, width: int, latents: int = 256, active: int = 8) -> None:
        super().__init__()
        self.encoder, self.decoder, self.active = nn.Linear(width, latents), nn.Linear(latents, width), active

    def encode(self, rows: torch.Tensor) -> torch.Tensor:
        scores = self.encoder(rows)
        values, chosen = scores.topk(self.active)
        return torch.zeros_like(scores).scatter(1, chosen, values.relu())


def standardise(features: torch.Tensor) -> torch.Tensor:
    """A few patches have huge norms, and would own the loss."""
    return nn.functional.layer_norm(features.float(), features.shape[1:])


def train(features: Path, epochs: int = 40) -> tuple[Autoencoder, list[float]]:
    """The model, and the share of the variance that it left unexplained in each epoch."""
    store = vlmtap.open(features)
    dataset = store.shuffled("patches", batch_size=256, seed=0)
    torch.manual_seed(0)
    model = Autoencoder(store.columns["patches"].width)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    unexplained = []
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        error = variance = 0.0
        for batch in DataLoader(dataset, batch_size=None):
            rows = standardise(batch["features"])
            loss = (model.decoder(model.encode(rows)) - rows).square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            error += loss.item()
            variance += (rows - rows.mean(0)).square().sum().item()
        unexplained.append(error / variance)
    return model, unexplained


@torch.no_grad()
def draw(model: Autoencoder, unexplained: list[float], features: Path, picture: Path) -> None:
    """The loss, and where each photo's three strongest latents fire."""
    store = vlmtap.open(features)
    figure = Figure(figsize=(10, 1.6 * len(store)), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1, 2))
    curve = left.subplots()
    curve.plot(range(1, len(unexplained) + 1), unexplained)
    curve.set(xlabel="epoch", ylabel="share of the training rows' variance unexplained", ylim=0)
    for row, name in zip(right.subplots(len(store), 4, squeeze=False), store.ids(), strict=True):
        record = store[name]
        codes = model.encode(standardise(record.features["patches"]))
        _, _, y, x = record.patches["patches"].T
        maps = torch.zeros(y.max() + 1, x.max() + 1, codes.shape[1]).index_put((y, x), codes)
        with Image.open(PHOTOS / name) as photo:
            row[0].imshow(photo.resize((256, 256)))
        for axes, latent in zip(row[1:], codes.sum(0).topk(3).indices.tolist(), strict=True):
            axes.imshow(maps[:, :, latent].numpy(), cmap="magma")
            axes.set_title(f"latent {latent}", fontsize=9)
        for axes in row:
            axes.set_axis_off()
    figure.savefig(picture)


def main() -> None:
    features, picture = WORK / "features", WORK / "sparse_autoencoder.png"
    vlmtap.extract(
        PHOTOS,
        features,
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
        processor_args={"do_image_splitting": False},
        taps=["patches=vision.-2:patches"],
    )
    model, unexplained = train(features)
    print(f"Variance unexplained: {unexplained[0]:.0%} in the first epoch, {unexplained[-1]:.0%} in the last")
    draw(model, unexplained, features, picture)
    print(f"Drew {picture}")


if __name__ == "__main__":
    main()
