"""Updates a job's progress bar while batches are running, and shows what the job waits for."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from vlmtap.deployments.batch import Activity
from vlmtap.jobs.pipeline import JobCounts

_POLL_EVERY_S = 2
_POLLS_REMEMBERED = 5


class Progress:
    def __init__(self, bar: tqdm, job_counts: JobCounts, activities: Callable[[], list[Activity]]) -> None:
        self._bar, self._job_counts, self._activities = bar, job_counts, activities
        self._waits: deque[list[str]] = deque(maxlen=_POLLS_REMEMBERED)
        self._lock = threading.Lock()

    @contextmanager
    def following(self) -> Iterator[None]:
        done = threading.Event()

        def follow() -> None:
            while not done.wait(_POLL_EVERY_S):
                self.poll()

        threading.Thread(target=follow, name="progress", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def poll(self) -> None:
        # Read the totals first, so that a batch that ends in between is not counted twice.
        settled = self._job_counts.stored + self._job_counts.failed
        activities = self._activities()
        self._waits.append([activity.waits_for for activity in activities] or ["input"])
        self._show(settled + sum(activity.rows for activity in activities))

    def show(self) -> None:
        self._show(self._job_counts.stored + self._job_counts.failed)

    def _show(self, rows: int) -> None:
        with self._lock:
            waits = Counter(cause for poll in list(self._waits) for cause in poll).most_common(1)
            remarks = [f"{self._job_counts.failed:,} failed"] * bool(self._job_counts.failed)
            self._bar.set_postfix_str(
                ", ".join(remarks + [f"waits for {cause}" for cause, _ in waits]), False
            )
            self._bar.update(max(min(rows, self._bar.total) - self._bar.n, 0))
