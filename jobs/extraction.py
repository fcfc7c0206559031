"""The extraction job, from arguments to summary."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TextIO

import ray

from vlmtap.actors.model.modes import vllm_is_cpu_build
from vlmtap.corpus import Source
from vlmtap.deployments.app import build_engine
from vlmtap.deployments.cluster import connect
from vlmtap.deployments.nodes import cluster_has_gpus, cluster_runs_bfloat16
from vlmtap.deployments.notes import activity_notes
from vlmtap.deployments.placement import cluster_nodes
from vlmtap.errors import StoreError, UsageError
from vlmtap.jobs.adding import summary_of_addition, write_session
from vlmtap.jobs.engines import delete_leftovers, describe_service, own_engines
from vlmtap.jobs.execution import plain_errors, ray_logs
from vlmtap.jobs.feeding import Feed, Tally
from vlmtap.jobs.introduction import default_tap_note, describe_corpus, describe_first_prompt
from vlmtap.jobs.job import Job
from vlmtap.jobs.progress import Progress
from vlmtap.jobs.resume import Backlog, find_backlog, remove_added_taps, remove_changed
from vlmtap.jobs.shared_folder import check_shared
from vlmtap.jobs.summary import Summary, count_rows, progress_bar
from vlmtap.service import EngineInfo
from vlmtap.store import WriteSession, check_writable
from vlmtap.store.additions import AdditionSession

if TYPE_CHECKING:
    from vlmtap.actors.model.plan import EnginePlan

logger = logging.getLogger(__name__)


def extract(
    source: Source,
    output: str | os.PathLike[str],
    *,
    model: str | None = None,
    taps: Sequence[str] | None = None,
    limit: int | None = None,
    service: str | None = None,
    batch_size: int | None = None,
    verbose: bool = False,
    **settings: Any,
) -> Summary:
    """Store the features of every row of `source` that `output` does not hold yet.

    `source` is anything that `vlmtap extract` reads, a list of dicts, a DataFrame, or a Hugging Face or Ray
    dataset. `output` is a folder or an S3 URL.
    `settings` are that command's flags, such as `prompt`, `max_new_tokens` and `engine_args={...}`.
    Rows that fail are counted in the summary; a wrong setting, engine or store raises a `VlmtapError`.
    So do stored rows whose text or image has changed, unless `redo_changed` is set.
    """
    values = {"model": model, "limit": limit, "service": service, "batch_size": batch_size, **settings}
    with ray_logs(verbose):
        return run_job(Job.check(source, output, taps, values), sys.stderr, verbose)


def run_job(job: Job, console: TextIO, verbose: bool, log: str | None = None) -> Summary:
    """Report progress on `console`. `log` is where the caller keeps everything else."""
    check_writable(job.output)
    job = job.continuing()
    with (
        planned(job, verbose) as (job, plan, info),
        write_session(job.output, job.manifest(info), job.settings.add_taps) as session,
    ):
        if log:
            print(f"Log: {log}", file=console)
        if "://" not in job.output:
            check_shared(job.output)
        delete_leftovers(job.output)
        backlog = _backlog(job, session, console)
        if not backlog.rows:
            raise UsageError("the corpus has no rows")
        print(
            describe_corpus(job, backlog.rows),
            *default_tap_note(job, info),
            sep="\n",
            file=console,
            flush=True,
        )
        tally = Tally(backlog.rows - backlog.outside - backlog.pending, job.settings.max_failed_share)
        seconds = 0.0
        if backlog.pending:
            print(describe_first_prompt(job, plan), file=console, flush=True)
            with _engines(job, plan, backlog, console) as app:
                feed = Feed(app, info, session.target, job.loader(), job.settings.batch_size)
                seconds = _run_feed(feed, backlog, job, tally, session, console)
        totals = session.finish()
    _check_counts(
        backlog, tally, totals.stored + len(session.rejected), totals.failed - len(session.rejected)
    )
    summary = Summary(job.output, tally.stored, tally.skipped, tally.failed, seconds, tally.example)
    if isinstance(session, AdditionSession):
        summary = summary_of_addition(summary, session)
    if problem := _left_undone(job, backlog):
        if backlog.pending:
            print(summary, file=console)
        raise UsageError(problem)
    return summary


def _backlog(job: Job, session: WriteSession, console: TextIO) -> Backlog:
    find = partial(find_backlog, job.corpus.ids(), job.settings.limit, session.target.url)
    within = (job.output, session.store.shards()) if isinstance(session, AdditionSession) else None
    backlog = find(session.shards(), job.corpus.dataset(), within)
    if backlog.changed and job.settings.redo_changed:
        print(f"Redoing {count_rows(backlog.changed)} whose text or image changed", file=console)
        remove_changed(backlog, session.target, session.shards())
        backlog = find(session.shards())
    if backlog.pending and (added := remove_added_taps(backlog, session.target)):
        print(f"New rows will lack {', '.join(added)}; run --add-taps again afterwards", file=console)
    if backlog.pending and (problem := _left_undone(job, backlog)):  # the error is hours away
        logger.warning("%s", problem)
    return backlog


def _left_undone(job: Job, backlog: Backlog) -> str | None:
    if backlog.changed:
        unnamed = backlog.changed - len(backlog.first_changed)
        ids = ", ".join(map(repr, backlog.first_changed)) + (f" and {unnamed:,} more" if unnamed else "")
        command = "the store's first command" if job.settings.add_taps else "the same command"
        return (
            f"the text or image of {count_rows(backlog.changed)} is not what was stored: {ids}; "
            f"to replace what is stored, run {command} with --redo-changed (in Python, redo_changed=True)"
        )
    if backlog.absent and not backlog.limited:
        return (
            f"the corpus lacks {count_rows(backlog.absent)} of the store, which cannot get the new taps "
            "from it; run the same command with the corpus that they came from"
        )
    return None


@contextmanager
def planned(job: Job, verbose: bool) -> "Iterator[tuple[Job, EnginePlan | None, EngineInfo]]":
    """Join the cluster and say what the job's engines are. A service has no plan: it runs already."""
    # Planning comes first so that a mistake is refused before Ray starts.
    plan = None if job.settings.service else job.plan(not vllm_is_cpu_build())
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
def _engines(job: Job, plan: "EnginePlan | None", backlog: Backlog, console: TextIO) -> Iterator[str]:
    say = partial(print, file=console, flush=True)
    if plan is None:
        say(f"Sending {count_rows(backlog.pending)} to service {job.settings.service}")
        yield str(job.settings.service)
        return
    if len(cluster_nodes()) == 1:  # Another node may lack the compiler that this one has.
        plan = job.compiled_if_repaid(plan, backlog.pending)
    application = build_engine(plan)
    device = "GPU" if plan.gpu else "CPU"
    dtype = plan.info.catalog.dtype
    say(f"Loading {plan.settings.model} ({dtype}, {device}) for {count_rows(backlog.pending)}")
    if plan.gpu and ray.available_resources().get("GPU", 0) < plan.ranks * plan.settings.replicas:
        say("Waiting for GPUs that other work holds; `ray status` shows it")
    with own_engines(application, job.output) as app:
        yield app


def _run_feed(
    feed: Feed, backlog: Backlog, job: Job, tally: Tally, session: WriteSession, console: TextIO
) -> float:
    started = time.monotonic()
    with progress_bar(backlog.pending, console) as bar, ExitStack() as running:
        progress = Progress(bar, tally, activity_notes(session.target.url).take_all)
        running.enter_context(progress.following())

        def report() -> None:
            session.check()
            progress.show()

        feed.run(backlog.select(job.corpus.dataset()), backlog.pending, tally, report)
    return time.monotonic() - started


def _check_counts(backlog: Backlog, tally: Tally, stored: int, failed: int) -> None:
    if tally.stored + tally.failed != backlog.pending:
        example = f" (one failure: {tally.example.cause})" if tally.example else ""
        raise StoreError(
            f"{count_rows(backlog.pending)} had to run but {tally.stored + tally.failed:,} did, "
            f"so the corpus is damaged or changed while the job read it{example}; run the same command again"
        )
    if stored < backlog.in_store + tally.stored or stored + failed < backlog.in_store + backlog.pending:
        raise StoreError(
            f"the store holds {count_rows(stored)} and lists {failed:,} as failed, fewer than were written; "
            "check that nothing else deletes or replaces its files, and run the same command again"
        )
