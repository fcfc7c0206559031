import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.jobs.mock_engine import png
from tests.tiny import build


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return str(build("llava", tmp_path_factory.mktemp("llava"), layers=2))


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A working folder with a photo, heads and tensors for a model that is 256 wide."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/a.png").write_bytes(png(1))
    for seed, name in enumerate(("probe", "other")):
        weight = torch.randn(7, 256, generator=torch.Generator().manual_seed(seed))
        save_file({"weight": weight}, f"{name}.safetensors")
    for name, values in {"ones": 1, "twos": 2, "zero": 0, "nan": np.nan}.items():
        np.save(name, np.full(256, values, np.float32))
    np.save("short", np.ones(255))
    torch.save(torch.ones(256), "pickle.pt")
    return tmp_path
