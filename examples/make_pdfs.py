"""Write eight made-up reports of five pages each, and a poor picture of one page to search for.

Run: python examples/make_pdfs.py
"""

import io
import textwrap
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from PIL import Image

WORK = Path("build/pdf_search")
WANTED = ("orchard", 3)
REPORTS = {
    "bakery": ["Rye", "Bagels", "Scones", "Brioche"],
    "ferry": ["Cars", "Lorries", "Bicycles", "Walkers"],
    "library": ["Novels", "Atlases", "Comics", "Poetry"],
    "museum": ["Fossils", "Coins", "Portraits", "Clocks"],
    "observatory": ["Comets", "Quasars", "Pulsars", "Moons"],
    "orchard": ["Apples", "Pears", "Plums", "Cherries"],
    "railway": ["Freight", "Express", "Sleeper", "Local"],
    "vineyard": ["Merlot", "Riesling", "Syrah", "Malbec"],
}
HEADINGS = ("Totals", "Month by month", "Shares", "Cost and yield", "Figures by quarter")


def draw_chart(axes: Axes, number: int, items: list[str], rng: np.random.Generator) -> None:
    """Each page of a report has another kind of chart."""
    colours = colormaps["tab20"](rng.choice(20, len(items), replace=False))
    values = rng.integers(10, 100, (len(items), 12))
    if number == 1:
        axes.bar(items, values[:, 0], color=colours)
    elif number == 2:
        for item, row, colour in zip(items, values, colours, strict=True):
            axes.plot(range(1, 13), row, label=item, color=colour, linewidth=3)
        axes.legend()
    elif number == 3:
        axes.pie(values[:, 0], labels=items, colors=colours, autopct="%d%%")
    elif number == 4:
        for item, row, colour in zip(items, values, colours, strict=True):
            axes.scatter(row[:6], row[6:], 120, label=item, color=colour)
        axes.legend()
    else:
        quarters = ["Q1", "Q2", "Q3", "Q4"]
        axes.table(
            values[:, :4], rowLabels=items, rowColours=colours, colLabels=quarters, bbox=(0.1, 0, 0.9, 1)
        )
        axes.set_axis_off()


def draw_page(report: str, number: int) -> Figure:
    items, rng = REPORTS[report], np.random.default_rng([list(REPORTS).index(report), number])
    changes = (
        f"{item} {rng.choice(['rose', 'fell'])} by {rng.integers(2, 40)}% this year." for item in items
    )
    page = Figure(figsize=(8.5, 11))
    page.text(0.1, 0.9, f"The {report}'s annual report", fontsize=26, weight="bold")
    page.text(0.1, 0.84, HEADINGS[number - 1], fontsize=20)
    page.text(0.1, 0.8, textwrap.fill(" ".join(changes), 56), fontsize=16, va="top")
    page.text(0.5, 0.05, str(number), fontsize=14)
    draw_chart(page.add_axes((0.14, 0.15, 0.74, 0.5)), number, items, rng)
    return page


def save_poor_picture(page: Figure, path: Path) -> None:
    """Save a page as a small, tilted and heavily compressed JPEG."""
    page.savefig(png := io.BytesIO(), format="png", dpi=60)
    tilted = Image.open(png).convert("RGB").rotate(1.5, Image.Resampling.BILINEAR, fillcolor="white")
    tilted.save(path, quality=40)


def main() -> None:
    (WORK / "pdfs").mkdir(parents=True, exist_ok=True)
    for report in REPORTS:
        # Without a date, a second run writes the same bytes, so a job does not see changed files.
        with PdfPages(WORK / "pdfs" / f"{report}.pdf", metadata={"CreationDate": None}) as pdf:
            for number in range(1, len(HEADINGS) + 1):
                pdf.savefig(draw_page(report, number))
    save_poor_picture(draw_page(*WANTED), WORK / "query.jpg")
    print(f"Wrote {len(REPORTS) * len(HEADINGS)} pages to {WORK / 'pdfs'}")
    print(f"{WORK / 'query.jpg'} shows {WANTED[0]}.pdf#page={WANTED[1]}")


if __name__ == "__main__":
    main()
