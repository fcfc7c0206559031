"""`vlmtap.transform`: checks its arguments on the driver, and builds the Ray Data stage."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import pyarrow as pa
from ray.data import ActorPoolStrategy, Dataset

from vlmtap.actors.engine.record_builder import RecordBuilder
from vlmtap.corpus.detect.description import column_parts, guesses
from vlmtap.corpus.readers.arrow import SAMPLE_ROWS, convert_table
from vlmtap.corpus.rows.layout import Origin
from vlmtap.deployments.batch import CALLS_PER_REPLICA, SHARD_BYTES
from vlmtap.deployments.placement import Node, cluster_nodes, place
from vlmtap.errors import UsageError
from vlmtap.jobs.extraction import planned
from vlmtap.jobs.job import Job
from vlmtap.jobs.ray_data import configured, ray_logs
from vlmtap.jobs.stage.outputs import OutputColumns
from vlmtap.jobs.stage.pages import page_column, split_documents
from vlmtap.jobs.stage.worker import TransformActor, start_engine
from vlmtap.jobs.startup_report import DryRun, DryRunRow, default_tap_note
from vlmtap.types.keyword_errors import errors_name_keywords
from vlmtap.types.keywords import TransformKeywords

if TYPE_CHECKING:
    from vlmtap.actors.planning.plan import EnginePlan

_UNSUPPORTED_SETTINGS = {
    "service": "starts engines of its own",
    "add_taps": "has no store",
    "redo_changed": "has no store",
}
_MOST_RETRIES = 3
"""The most retries of a batch that kills its actor. Ray's default is to retry without end."""


def transform(
    dataset: Dataset,
    *,
    model: str | os.PathLike[str] | None = None,
    taps: str | Sequence[str] | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    verbose: bool = False,
    **settings: Unpack[TransformKeywords],
) -> Dataset:
    """The rows of `dataset`, with a column for each tap and, for a row that failed, the cause in `error`.

    A PDF or a TIFF of several pages becomes a row for each page, with its number in `page`.
    `settings` are those of `vlmtap.extract`. This call reads only the first rows, to choose the columns.
    Engines start each time that the result is run, and end with that run.
    """
    if not isinstance(dataset, Dataset):
        raise UsageError(
            f"transform takes a Ray Dataset, not {type(dataset).__name__}; "
            "read it with ray.data, or use vlmtap.extract"
        )
    for name, reason in _UNSUPPORTED_SETTINGS.items():
        if settings.get(name):
            raise UsageError(f"transform {reason}; drop {name}, or use vlmtap.extract")
    if model is None:
        raise UsageError("name a model, as in model='llava-hf/llava-1.5-7b-hf'")
    values = {"model": os.fspath(model), "limit": limit, "batch_size": batch_size, **settings}
    with errors_name_keywords(), ray_logs(verbose):
        head = configured(dataset, ordered=True).limit(SAMPLE_ROWS).materialize()
        job = Job.check(head, os.devnull, taps, values)
        first_rows = head.take_batch(SAMPLE_ROWS, batch_format="pyarrow")
        with planned(job, verbose) as (job, plan, info):
            assert plan is not None
            options = actor_options(plan, cluster_nodes())
    outputs = OutputColumns(
        job.columns(info), generates=job.sampling.max_new_tokens > 0, has_video=bool(job.frame_settings)
    )
    outputs.check_free(head.columns())
    # Every row is passed on, in its own columns.
    layout = replace(job.corpus.layout, meta_type=None, skips_undownloaded=False)
    converted = convert_table(first_rows, layout, Origin("", ""), ids_only=False)
    first = _print_startup_report(job, plan, job.corpus.head if layout.paged else converted)
    start = partial(start_engine, plan, verbose)
    rows = dataset
    if layout.paged:
        column = page_column([*head.columns(), *(column.name for column in job.columns(info))])
        split = partial(split_documents, layout=layout, column=column)
        rows = rows.map_batches(split, batch_format="pyarrow", batch_size=None)
    rows = rows.limit(job.settings.limit) if job.settings.limit else rows
    # A block is one actor's work, and the engine would run dry between the batches of a large one.
    size = job.settings.batch_size or _batch_rows(plan, first)
    return rows.repartition(target_num_rows_per_block=size, strict=True).map_batches(
        TransformActor,
        fn_constructor_args=(start, layout, job.loader(), outputs, job.settings.max_failed_share),
        batch_format="pyarrow",
        batch_size=size,
        udf_modifying_row_count=False,
        compute=ActorPoolStrategy(
            min_size=plan.settings.replicas,
            max_size=info.replicas,
            max_concurrent_calls_per_actor=CALLS_PER_REPLICA,
            max_tasks_in_flight_per_actor=CALLS_PER_REPLICA,
            enable_true_multi_threading=True,
        ),
        **options,
    )


def actor_options(plan: "EnginePlan", nodes: Sequence[Node]) -> dict[str, Any]:
    """Returns Ray options that place an actor like a job's replica.

    It reserves no CPU, so that the stages around it can run.
    """
    placement = place(plan, nodes)
    if placement.spans_nodes:
        raise UsageError(
            f"transform needs each engine's {plan.ranks} GPUs on one node, and the cluster lacks room for "
            f"{plan.settings.replicas} of that size; lower replicas, tensor_parallel or pipeline_parallel, "
            "or use vlmtap.extract, whose engines can span nodes"
        )
    options = {**placement.options["ray_actor_options"], "max_task_retries": _MOST_RETRIES}
    if token := os.environ.get("HF_TOKEN"):  # A cluster that already runs does not inherit it.
        options["runtime_env"] = {"env_vars": {"HF_TOKEN": token}}
    return options


def _print_startup_report(job: Job, plan: "EnginePlan", rows: pa.Table) -> DryRunRow | None:
    """Show what was guessed, and return the first row that would reach the model."""
    parts = column_parts(job.corpus)
    lines = [f"{part}: {source.removesuffix(' (kept in meta)')}" for part, source in parts.items()]
    dry_run = DryRun(job, plan)
    first = next(dry_run.run(rows), None)
    prompt = (
        dry_run.describe(first)
        if first
        else "".join(f"The first rows will fail, such as {one}" for one in dry_run.failures[:1])
    )
    print(
        *lines,
        *guesses(job.corpus),
        *default_tap_note(job, plan.info),
        prompt,
        sep="\n",
        file=sys.stderr,
        flush=True,
    )
    return first


def _batch_rows(plan: "EnginePlan", first: DryRunRow | None) -> int:
    """Returns the engine's batch size, or fewer rows if their features would take more than a shard."""
    info = plan.info
    taps = info.catalog.bind(info.default_taps)
    counts = {}
    if first and first.layout and first.is_counted:
        counts = RecordBuilder(0, first.request, taps, first.layout).most_rows()
    row_bytes = sum(
        4 * column.width * (1 if column.one_row else counts.get(column.name, info.max_tokens))
        for column in (tap.column for tap in taps)
    )
    return min(max(SHARD_BYTES // max(row_bytes, 1), 1), info.batch_size)
