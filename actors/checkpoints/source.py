"""A checkpoint as its author published it: a folder, or a hub repository pinned to one commit."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import get_cached_repo_tree, hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from vlmtap.errors import UsageError, VlmtapError

ADAPTER_CONFIG = "adapter_config.json"

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class ModelSource:
    name: str
    """A hub name, or an absolute folder."""
    commit: str | None
    """None for a folder."""

    @classmethod
    def find(
        cls, name: str, revision: str | None = None, role: str = "model", recorded: str | None = None
    ) -> "ModelSource":
        """Finds a folder or a hub repository. One that has the `recorded` commit stays at that commit."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            if revision is not None:
                raise UsageError(f"{role} {name!r} is a folder, which has no revisions; drop the revision")
            if not any((folder / config).is_file() for config in _configs(role)):
                raise UsageError(
                    f"{role} folder {name!r} has no {_configs(role)[0]}; name the checkpoint's folder"
                )
            return cls(str(folder.resolve()), None)
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise UsageError(f"{role} {name!r} is not a folder; give a checkpoint folder or a hub name")
        if recorded is not None:
            with suppress(UsageError):  # It is another repository's, which the store then refuses.
                return cls(name, _keep_recorded_commit(name, revision, role, recorded))
        return cls(name, _resolve_commit(name, revision, role))

    def file(self, name: str) -> Path | None:
        """Returns the file's local path, downloading it if need be, or None if there is no such file.

        A file that cannot be fetched is an error, unless the checkpoint is known to lack it.
        """
        if self.commit is None:
            path = Path(self.name, name)
            return path if path.is_file() else None
        if self._is_listed(name) is False:
            return None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except RemoteEntryNotFoundError:
            return None
        except (LocalEntryNotFoundError, HfHubHTTPError) as error:
            cause = error.__cause__
            if isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404:
                return None  # Mirrors answer a bare 404.
            why = "the hub is switched off" if is_offline_mode() else "it could not be downloaded"
            raise VlmtapError(
                f"{name} of {self.name!r} is not cached, and {why}; with the network on, run "
                f"`hf download {self.name} --revision {self.commit}`, or name a folder that holds its files"
            ) from error

    def has(self, name: str) -> bool:
        """Whether it has that file. It is downloaded only if the hub's cache does not tell."""
        listed = None if self.commit is None else self._is_listed(name)
        return self.file(name) is not None if listed is None else listed

    def _is_listed(self, name: str) -> bool | None:
        """Whether the commit has that file, or None if the hub's cache does not record it."""
        if (cached := try_to_load_from_cache(self.name, name, revision=self.commit)) is not None:
            return isinstance(cached, str)  # Otherwise, the hub has answered that there is no such file.
        try:
            return any(file.path == name for file in get_cached_repo_tree(self.name, revision=self.commit))
        except CachedRepoTreeNotFoundError:
            return None

    def json(self, name: str) -> dict[str, Any]:
        """Reads a JSON file of the checkpoint. Returns an empty dict if there is no such file."""
        path = self.file(name)
        if path is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise UsageError(f"{name} of {self.name!r} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise UsageError(f"{name} of {self.name!r} does not hold a JSON object")
        return content

    def has_weights(self) -> bool:
        """Whether it holds the weights of a whole model."""
        return any(self.has(f"{name}.index.json") or self.has(name) for name in _WEIGHT_FILES)

    def shard_names(self) -> list[str]:
        """The files that hold the weights. A hub checkpoint without an index is downloaded to find out."""
        for name in _WEIGHT_FILES:
            if index := self.json(f"{name}.index.json"):
                return sorted(set(index["weight_map"].values()))
            if self.file(name):
                return [name]
        raise UsageError(f"{self.name!r} has no {' or '.join(_WEIGHT_FILES)}; name a whole checkpoint")


def _configs(role: str) -> tuple[str, ...]:
    """The files of which a checkpoint in this role has at least one."""
    return {"model": ("config.json", ADAPTER_CONFIG), "adapter": (ADAPTER_CONFIG,)}.get(
        role, ("config.json",)
    )


def _download_config(name: str, revision: str | None, configs: tuple[str, ...]) -> str:
    try:
        return hf_hub_download(name, configs[0], revision=revision)
    except (RevisionNotFoundError, RepositoryNotFoundError):
        raise
    except (LocalEntryNotFoundError, HfHubHTTPError):
        if len(configs) == 1:
            raise
        return _download_config(name, revision, configs[1:])


def _keep_recorded_commit(name: str, revision: str | None, role: str, recorded: str) -> str:
    commit = _resolve_commit(name, recorded, role)
    with suppress(UsageError):  # The commit outlives its branch.
        if (newest := _resolve_commit(name, revision, role)) != commit:
            logging.getLogger(__name__).warning(
                f"The {role} {name} is now at commit {newest}; going on with the recorded commit {commit}"
            )
    return commit


def _resolve_commit(name: str, revision: str | None, role: str) -> str:
    try:
        config = _download_config(name, revision, _configs(role))
    except RevisionNotFoundError:
        raise UsageError(f"{role} {name!r} has no revision {revision!r}; check its branches") from None
    except GatedRepoError:
        raise UsageError(f"{role} {name!r} is gated; accept its terms on the hub and set HF_TOKEN") from None
    except (RepositoryNotFoundError, HFValidationError):
        raise UsageError(
            f"{role} {name!r} is neither a folder nor on the hub; check the name, or set HF_TOKEN"
        ) from None
    except (RemoteEntryNotFoundError, LocalEntryNotFoundError, HfHubHTTPError):
        at = f" at revision {revision!r}" if revision else ""
        raise UsageError(
            f"{role} {name!r} is not a folder, and the hub gave no {_configs(role)[0]} for it{at}; "
            "check the name, the network and HF_TOKEN"
        ) from None
    # The hub's cache keeps each file under snapshots/<commit>/, so this works offline too.
    return Path(config).parent.name
