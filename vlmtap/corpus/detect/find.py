"""`find_corpus`, which detects a corpus from a sample, so that mistakes show before a model loads."""

import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from vlmtap.corpus.columns.guess import choose_columns, unseen_names
from vlmtap.corpus.columns.roles import KEY, FirstRows
from vlmtap.corpus.columns.value_kinds import holding_images
from vlmtap.corpus.corpus import Corpus, DatasetCorpus, FileCorpus, MemoryCorpus
from vlmtap.corpus.detect.documents import sampled_files, with_pages
from vlmtap.corpus.detect.image_roots import archives_with_images, coco_root, missing_file
from vlmtap.corpus.detect.locate import CorpusFiles, locate
from vlmtap.corpus.detect.sibling_manifest import manifest_to_read_instead
from vlmtap.corpus.file_types import LOOSE
from vlmtap.corpus.readers import stored_features
from vlmtap.corpus.readers.arrow import SAMPLE_ROWS
from vlmtap.corpus.readers.captions import CAPTION, has_caption
from vlmtap.corpus.readers.memory import memory_rows
from vlmtap.corpus.readers.parts import FilePart, captioned_for
from vlmtap.corpus.readers.sample import HEAD_ROWS, CorpusSample, sample_files, sample_tables
from vlmtap.corpus.readers.zips import open_zipped_files
from vlmtap.corpus.rows import meta
from vlmtap.corpus.rows.layout import CorpusLayout, Origin
from vlmtap.corpus.settings import CorpusSettings
from vlmtap.errors import UsageError
from vlmtap.io import locations
from vlmtap.types.settings import PromptSettings

if TYPE_CHECKING:
    from ray.data import Dataset

CorpusSource: TypeAlias = "str | os.PathLike[str] | Dataset | Iterable[Any]"
"""A path or a glob; or a Ray Dataset, a list, a DataFrame, an Arrow table or a Hugging Face dataset."""

SAMPLE_ENTRIES = 50_000

_CAPTION_SETTINGS = ("prompt_column", "prompt_template", "answer_column", "encoding")


def find_corpus(
    source: CorpusSource, settings: CorpusSettings, prompt_settings: PromptSettings | None = None
) -> Corpus:
    """Detect a corpus's format and columns. Ray must be running only if `source` is a Ray Dataset."""
    prompt_settings = prompt_settings or PromptSettings()
    if settings.image_root is not None:
        settings = settings.model_copy(update={"image_root": locations.absolute(settings.image_root)})
    with locations.short_retries():
        if isinstance(source, str | os.PathLike):
            return _find_files(os.fspath(source), settings, prompt_settings)
        if hasattr(source, "map_batches"):
            return _find_dataset(source, settings, prompt_settings)
        held = memory_rows(source, settings.number_rows)
        layout = _layout_without_files(held.sample, settings, prompt_settings)
        head = held.sample.head(layout)[:HEAD_ROWS]
        return MemoryCorpus(*with_pages(layout, head, sampled_files(layout, held.sample)), held.tables)


def _find_files(path: str, settings: CorpusSettings, prompt_settings: PromptSettings) -> Corpus:
    if not path:
        raise UsageError("the corpus's path is empty")
    found = locate(path)
    # Caption and sidecar files can supply a prompt column, but a zip has no columns of its own.
    names_text = (settings.prompt_column or settings.prompt_template) and found.parts[0].kind != "zip"
    has_own_question = "prompt" in prompt_settings.model_fields_set or names_text
    if not has_own_question and (manifest := manifest_to_read_instead(path, found)):
        return _find_files(manifest, settings, prompt_settings)
    file_parts = [part for part in found.parts if isinstance(part, FilePart) and part.kind not in LOOSE]
    if not file_parts:
        return _find_folder(path, found, settings, prompt_settings)
    if settings.image_template and file_parts[0].kind in ("tar", "zip"):
        raise UsageError(f"--image-template applies to a manifest, but {path} holds its images")
    sample = sample_files(path, file_parts, settings, SAMPLE_ENTRIES)
    layout = _choose_layout(sample, settings, prompt_settings)
    if missing := missing_file(layout, sample, [file_parts[0].origin, file_parts[-1].origin]):
        if len(file_parts) == 1 and (root := coco_root(layout, sample, file_parts[0].origin)):
            layout = replace(layout, settings=settings.model_copy(update={"image_root": root}))
        elif held := _with_held_images(layout, sample, prompt_settings):
            layout = held
        elif archives := archives_with_images(layout, sample, file_parts[0].origin):
            file_parts = [replace(part, archives=archives) for part in file_parts]
        else:
            raise UsageError(
                f"the corpus's files are missing, such as {missing:.300}; "
                "give their folder with --image-root, or build their paths with --image-template"
            )
    head = _head(layout, sample, file_parts[0])
    layout, head = with_pages(layout, head, sampled_files(layout, sample), file_parts[0].origin)
    return FileCorpus(layout, head, file_parts, passed_over=found.skipped)


def _head(layout: CorpusLayout, sample: CorpusSample, first: FilePart) -> pa.Table:
    with open_zipped_files(first.archives) as zipped:
        return zipped.refer_to(sample.head(layout)) if first.archives else sample.head(layout)


def _find_folder(
    path: str, found: CorpusFiles, settings: CorpusSettings, prompt_settings: PromptSettings
) -> Corpus:
    parts = found.parts
    images = list(islice((entry for part in parts for entry in part.first_entries(settings)), HEAD_ROWS))
    captioned = any(map(has_caption, images))
    for name, value in settings:
        applies = name in ("dpi", "pages") or (captioned and name in _CAPTION_SETTINGS)
        if value != CorpusSettings.model_fields[name].default and not applies:
            raise UsageError(
                f"--{name.replace('_', '-')} applies to a manifest, but {path} is plain {parts[0].kind}"
            )
    # The caption column gets no sample values, so that no role is ever guessed for it.
    names: FirstRows = {KEY: [], "video" if parts[0].kind == "videos" else "image": [b""]} | (
        {CAPTION: []} if captioned else {}
    )
    meta_type = pa.struct({CAPTION: pa.string()}) if captioned else None
    columns = choose_columns(names, settings, prompt_settings)
    layout = CorpusLayout(
        replace(columns, own=(CAPTION,) * captioned), meta_type, settings, captioned=captioned
    )
    head = layout.rows(list(captioned_for(layout, iter(images))), Origin("", ""))
    documents = [f"{found.root}/{name}" for name in found.documents]
    return FileCorpus(*with_pages(layout, head, documents), parts, found.others)


def _find_dataset(source: "Dataset", settings: CorpusSettings, prompt_settings: PromptSettings) -> Corpus:
    if settings.number_rows:
        raise UsageError("a Dataset's rows have no fixed order to number; give it an id column")
    blocks = source.limit(SAMPLE_ROWS).iter_batches(batch_size=None, batch_format="pyarrow")
    sample = sample_tables(
        "the Dataset", [(stored_features.as_corpus(table), Origin("", "")) for table in blocks]
    )
    layout = _layout_without_files(sample, settings, prompt_settings)
    columns = layout.columns
    # With include_paths, Ray's read_images and read_binary_files add a `path` that makes a good id.
    if "path" in columns.own and not (columns.id or settings.id_column or columns.by_path or columns.texts):
        layout = _choose_layout(
            sample, layout.settings.model_copy(update={"id_column": "path"}), prompt_settings
        )
    return DatasetCorpus(*with_pages(layout, sample.head(layout), sampled_files(layout, sample)), source)


def _layout_without_files(
    sample: CorpusSample, settings: CorpusSettings, prompt_settings: PromptSettings
) -> CorpusLayout:
    """Choose the layout of a Dataset or of rows in memory.

    Missing image files are not refused here, because they may exist only on the cluster's other nodes.
    """
    settings = settings.model_copy(update={"image_root": settings.image_root or os.getcwd()})
    layout = _choose_layout(sample, settings, prompt_settings)
    held = _with_held_images(layout, sample, prompt_settings)
    return held if held and missing_file(layout, sample, [Origin("", "")]) else layout


def _with_held_images(
    layout: CorpusLayout, sample: CorpusSample, prompt_settings: PromptSettings
) -> CorpusLayout | None:
    """Return a layout that uses the only column of image bytes, in place of a guessed column of paths."""
    settings, held = layout.settings, holding_images(sample.values)
    if len(held) != 1 or not layout.columns.images or not layout.columns.by_path or settings.image_column:
        return None
    return _choose_layout(sample, settings.model_copy(update={"image_column": tuple(held)}), prompt_settings)


def _choose_layout(
    sample: CorpusSample, settings: CorpusSettings, prompt_settings: PromptSettings
) -> CorpusLayout:
    if sample.store:
        columns = stored_features.choose_store_columns(sample.store, sample.values, settings, prompt_settings)
    else:
        columns = choose_columns(sample.values, settings, prompt_settings)
    own = {name: sample.type_of(name) for name in columns.own if name != meta.EXTRA or not sample.open_ended}
    if sample.open_ended:
        own[meta.EXTRA] = pa.string()
    return CorpusLayout(
        columns,
        pa.struct(own) if own else None,
        settings,
        unseen_names(sample.values, settings, columns, prompt_settings),
        "kept" if sample.open_ended else "none",
        prompt_settings.prompt,
        skips_undownloaded=columns.images == (sample.downloaded,),
    )
