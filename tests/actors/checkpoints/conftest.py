import shutil

import pytest
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLMTAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """Puts a folder into a hub cache as org/NAME, as `hf download` would, and returns its snapshot."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def download(folder, commit="a" * 40, branch="main", listed=True):
        repository = tmp_path / f"hub/models--org--{folder.name}"
        snapshot = shutil.copytree(folder, repository / "snapshots" / commit, dirs_exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        if listed:
            names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            write_tree_cache(str(repository), commit, dict.fromkeys(names, TreeCacheEntry(1, "0" * 40)))
        return snapshot

    return download
