// Attention knock-out: the answer when no token may attend to the marked patches.

import { Attention } from "./attention.js";
import { element } from "./dom.js";
import { gridSize } from "./overlay.js";

// The service takes edits of up to 2,000 characters, so a longer list of positions becomes several edits.
const LONGEST_EDIT = 2000;

// By image, so that the marks stay when it is run with another prompt.
const marksOf = new WeakMap();

export class Block {
  static needsAnswer = true;
  slider = "block";
  #run;
  #marks;
  #options;
  #positionsInBox = new Map();

  static pointsOf(model) {
    return Attention.pointsOf(model);
  }

  constructor(run, redraw) {
    this.#run = run;
    this.points = Block.pointsOf(run.model);
    if (marksOf.get(run.image)?.length !== run.cells.length) marksOf.set(run.image, run.cells.map(() => false));
    const marks = (this.#marks = marksOf.get(run.image));
    const button = (text, change) => element("button", {
      className: "small",
      onclick: () => {
        marks.forEach((marked, i) => (marks[i] = change(marked)));
        redraw();
      },
    }, text);
    this.#options = element("div", { className: "row" }, button("Invert", (marked) => !marked), button("Clear", () => false));
  }

  firstPoint() {
    return this.points[0];
  }

  pickPatch(position) {
    this.chosen = position;
  }

  // Marks these cells, or clears them if all are marked already.
  mark(indices) {
    const marked = !indices.every((i) => this.#marks[i]);
    for (const i of indices) this.#marks[i] = marked;
  }

  async scene(point) {
    const { cells, isTiled, model } = this.#run, marks = [...this.#marks], count = marks.filter(Boolean).length;
    const hasOtherLayers = this.points.length < model.layers.filter((one) => one.startsWith("layer.")).length;
    return {
      title: ["Blocking ", `${count} of ${cells.length} patches`],
      place: `from ${point} on`,
      colours: marks.map((marked) => (marked ? "rgba(12, 8, 38, 0.88)" : "transparent")),
      marking: true,
      about:
        "Click a patch or drag over several. From this layer on, no token may attend to them" +
        (isTiled ? ", or to the same part of the picture in the other tiles. " : ". ") +
        (hasOtherLayers ? "Only the layers that the slider offers are blocked. " : "") +
        "The vision tower still sees the whole picture, so other patches may tell of what is blocked.",
      options: this.#options,
      comparison: {
        heading: "With the patches blocked",
        hint: "Mark patches on the picture.",
        intervention: count ? async () => ({ edits: await this.#edits(point, marks) }) : undefined,
      },
    };
  }

  async #edits(point, marks) {
    const numbers = this.points.slice(this.points.indexOf(point)).map((one) => Number(one.split(".")[1]));
    const end = numbers[0] + numbers.length, isRange = numbers.length > 1 && numbers.at(-1) === end - 1;
    const edit = (keys) => `layer.${isRange ? `${numbers[0]}..${end}` : numbers}.attention[all]:${keys}+block`;
    if (marks.every(Boolean)) return [edit("image")];
    const lists = [];
    for (const position of await this.#positions(marks)) {
      const longer = lists.length && `${lists.at(-1)},${position}`;
      if (longer && edit(longer).length <= LONGEST_EDIT) lists[lists.length - 1] = longer;
      else lists.push(`${position}`);
    }
    return lists.map(edit);
  }

  async #positions(marks) {
    const run = this.#run, marked = run.cells.filter((_, i) => marks[i]);
    const inTiles = run.isTiled ? await this.#positionsInTiles(marked) : [];
    return [...new Set([...marked.map((cell) => cell.position), ...inTiles])].sort((a, b) => a - b);
  }

  // Only the service knows where each tile lies, so the page asks it for the rows in each marked box.
  async #positionsInTiles(marked) {
    const run = this.#run, known = this.#positionsInBox, boxes = boxesAround(marked, gridSize(run.cells));
    const unknown = boxes.filter((box) => !known.has(box));
    while (unknown.length) {
      const asked = unknown.splice(0, run.model.limits.max_taps);
      const record = await run.tapPrompt(run.image, asked.map((box, i) => `box_${i}=${run.layoutPoint}:${box}+cols[..1]`));
      asked.forEach((box, i) => known.set(box, record.rows(`box_${i}.positions`).map(([position]) => position)));
    }
    return boxes.flatMap((box) => known.get(box));
  }
}

// One `box[...]` selection for each stretch of neighbouring cells in a row.
function boxesAround(cells, { rows, columns }) {
  const stretches = [];
  for (const { row, column } of cells) {
    const last = stretches.at(-1);
    if (last?.row === row && last.end === column) last.end++;
    else stretches.push({ row, start: column, end: column + 1 });
  }
  return stretches.map(({ row, start, end }) => {
    const sides = [start / columns, row / rows, end / columns, (row + 1) / rows];
    return `box[${sides.map((side) => Number(side.toFixed(6)))}]`;
  });
}
