"""Runs an extraction job: plans it, finds the rows to store, feeds the engines and reports."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO, Unpack

import ray

from vlmtap.actors.planning.hardware import machine_has_gpus
from vlmtap.actors.preloaded import CHECKPOINT_MODULE, import_modules
from vlmtap.corpus import CorpusSource
from vlmtap.deployments.app import build_engine, wait_until_deployed
from vlmtap.deployments.cluster import connect
from vlmtap.deployments.cluster_state import activity_state
from vlmtap.deployments.nodes import cluster_has_gpus, cluster_runs_bfloat16
from vlmtap.deployments.placement import cluster_nodes
from vlmtap.errors import StoreError, UsageError
from vlmtap.jobs.add_taps import summary_of_addition, write_session
from vlmtap.jobs.digests import load_with_digests
from vlmtap.jobs.engines import delete_leftovers, describe_service, own_engines, prepared_input
from vlmtap.jobs.job import Job
from vlmtap.jobs.pipeline import FeederPipeline, JobCounts
from vlmtap.jobs.progress import Progress
from vlmtap.jobs.ray_data import plain_errors, ray_logs
from vlmtap.jobs.resume.backlog import PENDING, Backlog, find_backlog, new_labels
from vlmtap.jobs.resume.input_check import check_prepared_inputs
from vlmtap.jobs.resume.redo import apply_replacements, remove_added_taps, update_labels
from vlmtap.jobs.selection import RowSelection
from vlmtap.jobs.shared_folder import check_shared
from vlmtap.jobs.startup_report import default_tap_note, describe_corpus, describe_first_prompt
from vlmtap.jobs.summary import ALREADY_STORED, Summary, count_rows, progress_bar
from vlmtap.store import WriteSession, check_writable
from vlmtap.store.format.row_digest import UNKNOWN
from vlmtap.store.format.scratch import open_scratch
from vlmtap.store.format.shards import REPLACEMENTS
from vlmtap.store.write.additions import AdditionSession
from vlmtap.types.engine_info import EngineInfo
from vlmtap.types.keyword_errors import errors_name_keywords
from vlmtap.types.keywords import ExtractKeywords

if TYPE_CHECKING:
    from vlmtap.actors.planning.plan import EnginePlan

logger = logging.getLogger(__name__)


def extract(
    source: CorpusSource,
    output: str | os.PathLike[str],
    *,
    model: str | None = None,
    taps: str | Sequence[str] | None = None,
    limit: int | None = None,
    service: str | None = None,
    batch_size: int | None = None,
    verbose: bool = False,
    **settings: Unpack[ExtractKeywords],
) -> Summary:
    """Store the features of every row of `source` that `output` does not hold yet.

    `source` is anything that `vlmtap extract` reads, a list of dicts, a DataFrame, or a Hugging Face or Ray
    dataset. `output` is a folder or an S3 URL.
    `settings` are that command's flags, such as `prompt`, `max_new_tokens` and `engine_args={...}`.
    Rows that fail are counted in the summary, and in a logged warning. A wrong setting, engine or store
    raises a `VlmtapError`. So do stored rows whose text or image has changed, unless
    `redo_changed` is set.
    """
    values = {"model": model, "limit": limit, "service": service, "batch_size": batch_size, **settings}
    with errors_name_keywords(), ray_logs(verbose):
        summary = run_job(Job.check(source, output, taps, values), sys.stderr, verbose)
    if summary.failed:
        logger.warning("%s", summary.describe_failures())
    return summary


def run_job(job: Job, console: TextIO, verbose: bool, log: str | None = None) -> Summary:
    """Runs the job, and reports progress on `console`. `log` names the caller's file for other output."""
    check_writable(job.output)
    job = job.continuing()
    with (
        planned(job, verbose) as (job, plan, info),
        write_session(job.output, manifest := job.manifest(info), job.settings.add_taps) as session,
    ):
        say = partial(print, file=console, flush=True)
        if log:
            say(f"Log: {log}")
        check_shared(job.output)
        delete_leftovers(job.output)
        backlog = _backlog(job, session, console)
        say(describe_corpus(job, backlog.rows), *default_tap_note(job, info), sep="\n")
        to_redo = backlog.changed.count if job.settings.redo_changed else 0
        run = _EnginePhase(job, session, backlog, console)
        if rows := backlog.pending.count + to_redo:
            with _engines(job, plan, rows, console) as app:
                run.check_prepared_inputs(app, manifest.versions)
                run.feed(app, info)
        totals = session.finish()
        summary = run.summary()
    _check_store(
        backlog, run.new, totals.stored + len(session.rejected), totals.failed - len(session.rejected)
    )
    if isinstance(session, AdditionSession):
        summary = summary_of_addition(summary, session)
    if problem := _left_undone(job, backlog, run.redone):
        if rows or summary.relabelled:
            say(summary)
        raise UsageError(problem)
    return summary


def _backlog(job: Job, session: WriteSession, console: TextIO) -> Backlog:
    """Find the job's work, and do the part of it that needs no engine."""
    with open_scratch() as scratch:
        backlog = find_backlog(scratch, job.corpus, job.settings.limit, session, job.loader())
        if not backlog.rows:
            raise UsageError("the corpus has no rows")
        if backlog.relabelled and job.settings.add_taps:
            message = "the labels of %s are not those stored; the store's first command updates them"
            logger.warning(message, count_rows(backlog.relabelled))
        elif backlog.relabelled:
            print(f"Updating the labels of {count_rows(backlog.relabelled)}", file=console, flush=True)
            session.begin()  # A shard with new labels may keep its size, which would hide a kill.
            update_labels(session, new_labels(scratch))
        if backlog.pending.count and (added := remove_added_taps(scratch, PENDING, session.target)):
            print(f"New rows will lack {', '.join(added)}; run --add-taps again afterwards", file=console)
    if backlog.pending.count and not job.settings.redo_changed and (problem := _left_undone(job, backlog)):
        logger.warning("%s", problem)  # The error may be hours away.
    return backlog


class _EnginePhase:
    """The part of a job that needs its engines, and the counts of what they did."""

    def __init__(self, job: Job, session: WriteSession, backlog: Backlog, console: TextIO) -> None:
        self._job, self._session, self._backlog, self._console = job, session, backlog, console
        self._load = job.loader()
        self._seconds = 0.0
        self._unchanged = backlog.rows - backlog.outside - backlog.pending.count - backlog.changed.count
        self.new = JobCounts(self._unchanged, job.settings.max_failed_share)
        self.redone = JobCounts(self._unchanged, job.settings.max_failed_share)

    def check_prepared_inputs(self, app: str, versions: dict[str, Any]) -> None:
        store, samples = self._session.target, self._backlog.samples
        if isinstance(self._session, AdditionSession):
            # Such a job compares every row's token ids as it ends, which leaves only the pixels to check.
            store = self._session.store.target
            samples = [sample for sample in samples if sample.digest.pixels != UNKNOWN]
        check_prepared_inputs(store, samples, self._load, partial(prepared_input, app), versions)

    def feed(self, app: str, info: EngineInfo) -> None:
        session, backlog, started = self._session, self._backlog, time.monotonic()
        load = partial(load_with_digests, self._load)
        feed = FeederPipeline(app, info, session.target, load, self._job.settings.batch_size)
        session.begin()
        if backlog.pending.count:
            self._send(feed, backlog.pending, self.new)
        if backlog.changed.count and self._job.settings.redo_changed:
            print(
                f"Redoing {count_rows(backlog.changed.count)} whose text or image changed", file=self._console
            )
            self._send(
                replace(feed, target=replace(feed.target, prefix=REPLACEMENTS)), backlog.changed, self.redone
            )
            session.shut_out_writers()
            if added := apply_replacements(session):
                print(f"Redone rows lack {', '.join(added)}; run --add-taps again", file=self._console)
        self._seconds = time.monotonic() - started

    def summary(self) -> Summary:
        backlog = self._backlog
        unread = self._job.corpus.skipped(None if backlog.rows == self._job.settings.limit else backlog.rows)
        reasons = {
            ALREADY_STORED: self._unchanged - backlog.unchecked,
            "already stored, and no longer readable in the corpus": backlog.unchecked,
            "stored with another text or image": backlog.changed.count - self.redone.stored,
            "not in the store that gets the taps": backlog.outside,
            **unread.rows,
        }
        return Summary(
            self._job.output,
            stored=self.new.stored + self.redone.stored,
            failed=self.new.failed,
            skipped_rows={reason: count for reason, count in reasons.items() if count},
            seconds=self._seconds,
            example_failure=self.new.example,
            relabelled=0 if self._job.settings.add_taps else backlog.relabelled,
            skipped_files=dict(unread.files),
        )

    def _send(self, feed: FeederPipeline, rows: RowSelection, job_counts: JobCounts) -> None:
        with progress_bar(rows.count, self._console) as bar:
            progress = Progress(bar, job_counts, activity_state(feed.target.url).take_all)

            def report() -> None:
                self._session.check()
                progress.show()

            with progress.following():
                feed.run(rows.rows(), rows.count, job_counts, report)
        if job_counts.stored + job_counts.failed != rows.count:
            example = f" (one failure: {job_counts.example.cause})" if job_counts.example else ""
            raise StoreError(
                f"{count_rows(rows.count)} had to run but {job_counts.stored + job_counts.failed:,} did, "
                "so the corpus "
                f"is damaged or changed while the job read it{example}; run the same command again"
            )


def _left_undone(job: Job, backlog: Backlog, redone: JobCounts | None = None) -> str | None:
    if redone and (failure := redone.example):
        return (
            f"{count_rows(redone.failed)} whose text or image changed could not be redone, such as "
            f"{failure.id!r}: {failure.cause}; the store keeps the old features until a redo succeeds"
        )
    if (changed := backlog.changed.count) and not job.settings.redo_changed:
        unnamed = changed - len(backlog.first_changed)
        ids = ", ".join(map(repr, backlog.first_changed)) + (f" and {unnamed:,} more" if unnamed else "")
        command = "the store's first command" if job.settings.add_taps else "the same command"
        return (
            f"the text or image of {count_rows(changed)} is not what was stored: {ids}; "
            f"to replace what is stored, run {command} with --redo-changed (in Python, redo_changed=True)"
        )
    if backlog.absent and job.settings.limit is None:
        return (
            f"the corpus lacks {count_rows(backlog.absent)} of the store, which cannot get the new taps "
            "from it; run the same command with the corpus that they came from"
        )
    return None


@contextmanager
def planned(job: Job, verbose: bool) -> "Iterator[tuple[Job, EnginePlan | None, EngineInfo]]":
    """Joins the cluster, and yields the job with its engine's plan and description.

    The plan is None for a job on a service, whose engines are running already.
    """
    # Planning comes first so that a mistake is refused before Ray starts.
    plan = None
    if not job.settings.service:
        import_modules(CHECKPOINT_MODULE)
        plan = job.plan(machine_has_gpus())
    with connect(verbose=verbose), plain_errors():
        if plan is None:
            info = _check_service(job)
            yield job.fitted(info), None, info
            return
        assert job.engine is not None
        gpu = cluster_has_gpus()
        bfloat16 = cluster_runs_bfloat16(job.engine, gpu)
        if gpu != plan.gpu or not bfloat16:
            plan = replace(job, bfloat16=bfloat16).plan(gpu)
        yield job.fitted(plan.info), plan, plan.info


def _check_service(job: Job) -> EngineInfo:
    service = str(job.settings.service)
    info = describe_service(service)
    if job.sampling.max_new_tokens and not info.can_generate:
        raise UsageError(
            f"service {service!r} loaded only part of the model; start it without taps to generate"
        )
    job.check_edits(info)
    if job.engine is not None:
        job.check_model(info, cluster_has_gpus())
    return info


@contextmanager
def _engines(job: Job, plan: "EnginePlan | None", rows: int, console: TextIO) -> Iterator[str]:
    say = partial(print, file=console, flush=True)
    if plan is None:
        say(describe_first_prompt(job, plan))
        say(f"Sending {count_rows(rows)} to service {job.settings.service}")
        yield str(job.settings.service)
        return
    if len(cluster_nodes()) == 1:  # Another node may lack the compiler that this one has.
        plan = job.compiled_if_worthwhile(plan, rows)
    device, dtype = "GPU" if plan.gpu else "CPU", plan.info.catalog.dtype
    waits = plan.gpu and ray.available_resources().get("GPU", 0) < plan.ranks * plan.settings.replicas
    with own_engines(build_engine(plan), job.output) as app:
        say(describe_first_prompt(job, plan))  # Meanwhile the engines import their libraries.
        say(f"Loading {plan.settings.model} ({dtype}, {device}) for {count_rows(rows)}")
        if waits:
            say("Waiting for GPUs that other work holds; `ray status` shows it")
        wait_until_deployed(app, console)
        yield app


def _check_store(backlog: Backlog, new: JobCounts, stored: int, failed: int) -> None:
    if stored < backlog.in_store + new.stored or stored + failed < backlog.in_store + backlog.pending.count:
        raise StoreError(
            f"the store holds {count_rows(stored)} and lists {failed:,} as failed, fewer than were written; "
            "check that nothing else deletes or replaces its files, and run the same command again"
        )
