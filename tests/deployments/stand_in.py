"""The real replica around a double of the engine. As a program, the `vlmtap` command with that replica."""

import asyncio
import atexit
import os
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.deployments.fakes import INFO, fake_plan, record_for
from vlmtap.deployments import app, replica
from vlmtap.errors import CaptureError, TooLargeError, UnavailableError, UsageError
from vlmtap.types.record import PreparedInput
from vlmtap.types.streaming import Delta


class ChangedModelError(UsageError):
    pass


class EngineDouble:
    """A request's id says how it goes. Files in `notes` steer it, and tell the test what happened."""

    info = INFO

    def __init__(self, notes):
        self._notes = notes

    @classmethod
    async def start(cls, plan, *_, **__):
        notes = plan.notes
        (notes / "core died").unlink(missing_ok=True)
        if (notes / "changed").exists():
            raise ChangedModelError("the weights\nchanged")
        if (notes / "hold").exists():
            core = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
            (notes / "held").touch()
            while (notes / "hold").exists():
                await asyncio.sleep(0.1)
            core.kill()
        (notes / "pid").write_text(str(os.getpid()))
        return cls(notes)

    @asynccontextmanager
    async def admit(self, request, limits=None, answer=None, **_):
        if request.id == "large":
            raise TooLargeError(f"more than {limits.max_tokens} tokens")
        yield lambda: self._run(request, answer)

    async def _run(self, request, answer):
        if answer:
            return await self._answer(request, answer)
        if request.id == "die":
            os._exit(1)
        if request.id == "slow":
            (self._notes / "waiting").touch()
            try:
                await asyncio.Event().wait()
            finally:
                (self._notes / "cancelled").touch()
        return record_for(request)

    async def _answer(self, request, answer):
        """OpenAI's requests have no id, so their prompt says how they go."""
        if request.prompt == "large":
            raise TooLargeError("the prompt is too long")
        if answer.options.incremental:
            answer.put(Delta([7], "so ", []))
        if request.prompt == "fail":
            raise CaptureError("a rank failed")
        if request.prompt == "slow":
            try:
                await asyncio.Event().wait()
            finally:
                (self._notes / "answer cancelled").touch()
        answer.put(Delta([8], "it is", [], "stop"))
        return record_for(request)

    async def prepared_input(self, request):
        return PreparedInput([5, 6, 7], None)

    async def layout(self, request):
        return SimpleNamespace(token_ids=[5, 6, 7], images=request.images, image_positions=[0])

    def check_health(self):
        if (self._notes / "core died").exists():
            raise UnavailableError("the engine died: a kernel failed")

    def waits_for(self):
        return "the engine"

    def shutdown(self):
        pass


class Replica(replica.EngineReplica):
    async def __init__(self, plan, spans_nodes):
        replica.Engine = SimpleNamespace(start=EngineDouble.start)
        replica.PreloadedProcess = replica.import_modules = mock.Mock()
        await super().__init__(plan, spans_nodes)


def run_command(notes, *words):
    from vlmtap.cli import main
    from vlmtap.jobs import extraction
    from vlmtap.jobs.job import Job

    plan = fake_plan()
    plan.notes = Path(notes)
    app.EngineReplica = Replica
    app.plan_engine = Job.plan = lambda *_, **__: plan
    extraction.describe_first_prompt = lambda job, plan: ""
    atexit.register(time.sleep, 4)  # Ray's own SIGTERM handler allows 3 s, and a real engine takes longer.
    return main(words)


if __name__ == "__main__":
    from tests.deployments import stand_in  # Replicas can import this name, but not __main__.

    sys.exit(stand_in.run_command(*sys.argv[1:]))
