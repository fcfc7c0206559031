"""Results as Markdown tables and a chart."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.speed.race import EXTRACT, HOOKED, JOB, LENS, LIMIT, OURS, PLAIN, UNTAPPED, Result

Grid = dict[tuple[str, str], dict[str, Result]]


def arrange(results: list[Result]) -> Grid:
    """By model and workload."""
    grid: Grid = {}
    for result in sorted(results, key=lambda result: (result.model, result.workload)):
        grid.setdefault((result.model, result.workload), {})[result.contender] = result
    return grid


def tables(grid: Grid) -> Iterator[str]:
    ran = {name for row in grid.values() for name, result in row.items() if result.rates}
    names = [name for name in (OURS, UNTAPPED, JOB, PLAIN, HOOKED, LENS, EXTRACT, LIMIT) if name in ran]
    yield from _heading(["Images a second", *names])
    for (model, letter), row in grid.items():
        yield _line([f"{model} ({letter})", *(spread(row[name].rates) for name in names)])

    rivals = [name for name in (UNTAPPED, PLAIN, HOOKED, LENS, EXTRACT, JOB) if name in ran]
    yield ""
    yield from _heading(["vlmtap ÷", *rivals, "Lowest cosine"])
    for (model, letter), row in grid.items():
        ratios = [row[name].ratios for name in rivals]
        yield _line([f"{model} ({letter})", *map(spread, ratios), f"{row[OURS].cosine:.4f}"])

    notes: dict[tuple[str, str, str], str] = {}
    for (model, letter), row in grid.items():
        for name, result in row.items():
            if result.note:
                notes[model, name, result.note] = notes.get((model, name, result.note), "") + letter
    yield ""
    yield from (f"- {model} ({letters}), {name}: {note}" for (model, name, note), letters in notes.items())


def chart(grid: Grid, file: Path) -> None:
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(model for model, _ in grid))
    colours = {OURS: "#d1495b", PLAIN: "#30638e", LENS: "#00a896", EXTRACT: "#edae49", HOOKED: "#999999"}
    ran = [name for name in colours if any(name in row and row[name].rates for row in grid.values())]
    figure = Figure((5.5 * len(models), 3.6), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        rows = {letter: row for (other, letter), row in grid.items() if other == model}
        for place, name in enumerate(ran):
            heights = [
                median(row[HOOKED].ratios) / median(row[name].ratios) if row[name].ratios else 0
                for row in rows.values()
            ]
            places = [n + 0.8 * (place + 0.5) / len(ran) - 0.4 for n in range(len(rows))]
            bars = axes.bar(places, heights, 0.8 / len(ran), color=colours[name], label=name)
            labels = [f"{height:.2f}" if height else "" for height in heights]
            axes.bar_label(bars, labels, fontsize=7, rotation=90, padding=2)
        axes.margins(y=0.12)
        axes.set_xticks(range(len(rows)), [f"({letter})" for letter in rows])
        axes.set(title=model, ylabel="images a second ÷ transformers'")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="upper left")
    figure.savefig(file, dpi=110)


def spread(values: list[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.2f}" if values else ""
    return f"{median(values):.2f} ±{(max(values) - min(values)) / 2:.2f}"


def _heading(cells: list[str]) -> list[str]:
    return [_line(cells), "|---" * len(cells) + "|"]


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
