"""Builds the manifest of a store that a job or a service is about to write."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from vlmtap.io.images import IMAGE_POLICY, VIDEO_POLICY
from vlmtap.store.format.manifest import VIDEO, Manifest
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.record import Column
from vlmtap.types.settings import EditSettings


def build_manifest(
    info: EngineInfo,
    taps: Sequence[str],
    columns: tuple[Column, ...],
    edit_settings: EditSettings,
    *,
    writer_settings: dict[str, Any],
    video_settings: dict[str, Any] | None,
    meta_type: pa.StructType | None,
) -> Manifest:
    """Records the model, taps and edits, and whatever else the writer holds the same for every row.

    `video_settings` is None unless the rows are videos.
    """
    settings = {
        **info.identity,
        "taps": {column.name: column.tap for column in columns},
        **info.catalog.recorded(taps, edit_settings.edits, edit_settings.tensors),
        "image_policy": IMAGE_POLICY,
        **writer_settings,
    }
    if video_settings is not None:
        settings[VIDEO] = video_settings | VIDEO_POLICY
    return Manifest(
        settings, columns, meta_type, model_files=info.model_files, architecture=info.catalog.architecture
    )
