"""Runs one model's workloads: warm, in interleaved repeats, with every output held against transformers'."""

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed import limit
from benchmarks.speed.inputs import fresh_images
from benchmarks.speed.process import Contender, ContenderError, in_turns
from benchmarks.speed.workloads import WORKLOADS, Model, Output, Workload

OURS, JOB, HOOKED, LIMIT = "vlmtap", "vlmtap, whole job", "transformers", "limit"
UNTAPPED = "vlmtap, no taps"
PLAIN, LENS, EXTRACT = "plain vLLM", "vllm-lens", "extract_hidden_states"
CONTENDERS = (OURS, UNTAPPED, JOB, PLAIN, HOOKED, LENS, EXTRACT)

_HEATS = ((UNTAPPED, PLAIN, HOOKED), (JOB,), (LENS,), (EXTRACT,))
"""vlmtap runs in each, since memory does not hold all the engines at once."""
_JOB_IMAGES = 16
"""The whole job gets this many times the images, to have several shards."""
_LEAST_COSINE = 0.99


@dataclass
class Result:
    model: str
    workload: str
    contender: str
    rates: list[float] = field(default_factory=list)
    """Images a second, in each repeat."""
    ratios: list[float] = field(default_factory=list)
    """vlmtap's rate in the same repeat over each of those, so that drift in the machine's speed cancels."""
    cosine: float | None = None
    """The lowest over its outputs, against transformers'."""
    note: str = ""


@dataclass
class Race:
    model: Model
    folder: Path
    images: int
    repeats: int
    contenders: list[str]
    lens_python: str | None

    def __post_init__(self) -> None:
        self._running: dict[str, tuple[dict[str, Any], Contender]] = {}
        self._broken: dict[str, str] = {}
        self._references: dict[tuple[str, int], list[Output]] = {}
        self._numbers = itertools.count()
        self._multiply_rate = limit.multiply_rate(self.model.dtype)

    def run(self, workloads: list[Workload]) -> Iterator[Result]:
        for heat in _HEATS:
            names = [name for name in heat if name in self.contenders]
            for workload in workloads:
                yield from self._run_heat(workload, names)
            self.close()  # A heat repeats the images of the first, which no cache may have seen.

    def _run_heat(self, workload: Workload, names: list[str]) -> list[Result]:
        results = {name: Result(self.model.name, workload.letter, name) for name in names}
        ours = Result(self.model.name, workload.letter, OURS)
        for result in results.values():
            self._start(result, workload)
        if self._running.keys() & results.keys():
            self._start(ours, workload)
        for result in results.values():
            self._attempt(result, lambda result: self._warm_up(result, workload))
        entrants = [result for result in results.values() if result.contender in self._running]
        if not entrants:
            return list(results.values())
        self._warm_up(ours, workload)
        for repeat in range(self.repeats):
            self._repeat(workload, repeat, ours, entrants)
        if HOOKED not in results:
            return list(results.values())
        return [ours, *results.values(), self._limit(workload)]

    def _repeat(self, workload: Workload, repeat: int, ours: Result, peers: list[Result]) -> None:
        images = self.folder / f"images-{workload.letter}{repeat}"
        if not images.exists():
            fresh_images(images, self._count(workload))
        entrants = {self._running[result.contender][1]: result for result in (ours, *peers)}
        raced = in_turns({one: workload for one in entrants if entrants[one].contender != JOB}, images)
        for job in entrants.keys() - raced.keys():  # It times itself, by the wall clock.
            raced[job] = job.run(workload, self._job_images(images))
        for contender, (seconds, outputs) in raced.items():
            result = entrants[contender]
            result.rates.append(len(outputs) / len(workload.prompts) / seconds)
            result.ratios.append(ours.rates[-1] / result.rates[-1])
            print(
                f"{result.model} ({result.workload}) {result.contender}: {result.rates[-1]:.3f}",
                file=sys.stderr,
            )
            if result.contender == HOOKED:
                self._references[workload.letter, repeat] = outputs
        for contender, (_, outputs) in raced.items():
            _compare(entrants[contender], outputs, self._references[workload.letter, repeat])

    def _count(self, workload: Workload) -> int:
        return max(self.images // len(workload.prompts), 1)

    def _limit(self, workload: Workload) -> Result:
        outputs = self._references[workload.letter, 0][: len(workload.prompts)]
        lengths = [output.prompt_length for output in outputs]
        best = self._multiply_rate / limit.operations(self.model, workload, lengths)
        note = f"{self._multiply_rate / 1e9:.0f} GFLOP/s"
        return Result(self.model.name, workload.letter, LIMIT, [best], note=note)

    def close(self) -> None:
        for name in list(self._running):
            self._stop(name)

    def _attempt(self, result: Result, action: Callable[[Result], Any]) -> Any:
        try:
            return action(result)
        except ContenderError as error:
            self._running.pop(result.contender, None)
            if result.contender in (OURS, HOOKED):
                raise
            result.note = self._broken[result.contender] = f"failed: {error}"

    def _start(self, result: Result, workload: Workload) -> None:
        name = result.contender
        recipe = self._broken.get(name) or self._recipe(name, workload)
        if name in self._running and self._running[name][0] != recipe:
            self._stop(name)
        if isinstance(recipe, str):
            result.note = recipe
        elif name not in self._running:
            log = self.folder / f"{name}.log"
            self._running[name] = recipe, Contender(log=log, model=self.model, **recipe)

    def _warm_up(self, result: Result, workload: Workload) -> None:
        if (name := result.contender) not in self._running:
            return
        contender, count = self._running[name][1], self._count(workload)
        contender.run(workload, self._images(max(count // 4, 1)))
        if name == PLAIN:
            result.note = self._fastest_mode[1]
        if name == HOOKED:
            images, rows = self._images(count), count * len(workload.prompts)
            sizes = sorted({min(size, rows) for size in (1, 8, 64)})
            best = min(sizes, key=lambda size: contender.run(workload, images, batch_size=size)[0])
            contender.run(workload, self._images(0), batch_size=best)
            result.note = f"batches of {best}"

    def _recipe(self, name: str, workload: Workload) -> dict[str, Any] | str:
        """How to start a contender, or why it sits this workload out."""
        if name == HOOKED:
            return {"kind": "hooked.Hooked"}
        if name in (PLAIN, UNTAPPED) and workload.letter in "ef":
            return "cannot stop early"
        if name == PLAIN:
            return _plain(self._fastest_mode[0])
        if name == UNTAPPED:
            return {"kind": "tapped.Untapped"}
        if name == OURS:  # One engine serves the workloads that need the whole model.
            served = workload.letter if workload.letter in "ef" else "ab"
            return {"kind": "tapped.Tapped", "taps": [WORKLOADS[letter].tap(self.model) for letter in served]}
        if name == JOB:
            job = {"kind": "tapped.WholeJob", "taps": [workload.tap(self.model)]}
            return job if workload.letter == "a" else "not run"
        if workload.point == "projector":
            return "has no such point"
        if name == LENS:
            return (
                {"kind": "engines.Lens", "python": self.lens_python} if self.lens_python else "not installed"
            )
        if workload.new_tokens:
            return "saves the prompt's rows only"
        return {"kind": "engines.ExtractHiddenStates", "layers": workload.layers(self.model)}

    @cached_property
    def _fastest_mode(self) -> tuple[str, str]:
        """Plain vLLM's, by its time for (c). Only the winner stays, for lack of memory."""
        modes = {
            mode: Contender(log=self.folder / f"{mode}.log", model=self.model, **_plain(mode))
            for mode in ("eager", "compiled")
        }
        for contender in modes.values():
            contender.run(WORKLOADS["c"], self._images(1))
        raced = in_turns(dict.fromkeys(modes.values(), WORKLOADS["c"]), self._images(self.images))
        seconds = {mode: raced[contender][0] for mode, contender in modes.items()}
        best, other = sorted(modes, key=seconds.__getitem__)
        modes[other].stop()
        self._running[PLAIN] = _plain(best), modes[best]
        return best, f"{best}; {other} took {seconds[other] / seconds[best]:.2f} times as long"

    def _images(self, count: int) -> Path:
        return fresh_images(self.folder / f"images-{next(self._numbers)}", count)

    def _job_images(self, first: Path) -> Path:
        folder = self._images(_JOB_IMAGES * self.images)
        for image in first.iterdir():
            (folder / image.name).write_bytes(image.read_bytes())
        return folder

    def _stop(self, name: str) -> None:
        self._running.pop(name)[1].stop()


def _plain(mode: str) -> dict[str, Any]:
    return {"kind": "engines.Plain", "enforce_eager": mode == "eager"}


def _compare(result: Result, outputs: list[Output], reference: list[Output]) -> None:
    """Raises if a contender did less than transformers, or something else."""
    for output, expected in zip(outputs, reference, strict=False):
        lengths = [(one.prompt_length, len(one.generated)) for one in (output, expected)]
        if lengths[0] != lengths[1]:
            raise ValueError(f"{result.contender} ran {lengths[0]} prompt and new tokens, not {lengths[1]}")
        if result.contender in (PLAIN, UNTAPPED):
            continue
        # Rounding can tip a greedy choice, and the rows after that differ with reason.
        same = map(int.__eq__, output.generated, expected.generated)
        rows = len(list(itertools.takewhile(bool, same))) if expected.generated else None
        for got, wanted in zip(output.features, expected.features, strict=True):
            if got.shape != wanted.shape:
                raise ValueError(f"{result.contender} gave {got.shape}, not {wanted.shape}")
            if rows != 0:
                cosine = torch.cosine_similarity(got[:rows].double(), wanted[:rows].double()).mean().item()
                result.cosine = min(cosine, result.cosine or 1)
    if (result.cosine or 1) < _LEAST_COSINE:
        result.note = "its features differ from transformers'"
