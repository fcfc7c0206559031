// The logit lens: the words that the output head reads in each patch, at an earlier layer.

import { element, percent } from "./dom.js";
import { Layers } from "./layers.js";
import { tokenText, visible } from "./words.js";

const TOP = 5;
// Each row is multiplied by the whole vocabulary.
const ROWS_AT_ONCE = 1024;
const LISTED_WORDS = 8;
const GOLDEN_ANGLE = 137.5;

export class Lens {
  #run;
  #texts = new Map();
  #hues = new Map();

  static pointsOf(model) {
    return model.layers;
  }

  constructor(run) {
    this.#run = run;
    this.points = Lens.pointsOf(run.model);
    this.layers = new Layers(run, this.points, (point) => this.tap(point), ROWS_AT_ONCE / run.cells.length);
  }

  pickPatch(position) {
    this.chosen = position;
  }

  tap(point) {
    const { cells, patches } = this.#run;
    const isWhole = cells.length === patches.filter(([image]) => image >= 0).length;
    const rows = isWhole ? "image" : `${cells[0].position}..${cells.at(-1).position + 1}`;
    return `${point}:${rows}${point === "final" ? "" : "+norm"}+logits+softmax+top${TOP}`;
  }

  async scene(point) {
    const rows = await this.layers.load(point), ids = rows(".indices"), chances = rows();
    const unknown = [...new Set(ids.flatMap((row) => [...row]))].filter((id) => !this.#texts.has(id));
    (await this.#run.detokenize(unknown)).forEach((bytes, i) => this.#texts.set(unknown[i], visible(tokenText(bytes))));
    const rowAt = new Map(rows(".positions").map(([position], row) => [position, row]));
    const guesses = this.#run.cells.map(({ position }) => {
      const row = rowAt.get(position);
      return Array.from(ids[row], (id, rank) => ({ text: this.#texts.get(id), chance: chances[row][rank] }));
    });
    const labels = guesses.map(([best]) => best.text);
    const common = [...Map.groupBy(labels, (text) => text)].sort((a, b) => b[1].length - a[1].length);
    const listed = common.slice(0, LISTED_WORDS).map(([text, all]) => {
      const chip = element("span", { className: "chip" }, `${text} ×${all.length}`);
      chip.style.background = this.#colour(text, 1);
      return chip;
    });
    return {
      title: ["The ", "top word", " on each patch"],
      colours: guesses.map(([best]) => this.#colour(best.text, 0.45 + 0.4 * best.chance)),
      labels,
      about: "What the output head reads in each patch at this layer. Pick a patch for its five likeliest tokens.",
      options: element("div", { className: "chips" }, ...listed),
      describe: (i) => guesses[i].map(bar),
    };
  }

  // A word keeps its colour from layer to layer.
  #colour(text, opacity) {
    if (!this.#hues.has(text)) this.#hues.set(text, this.#hues.size * GOLDEN_ANGLE);
    return `oklch(0.42 0.11 ${this.#hues.get(text)} / ${opacity})`;
  }
}

function bar({ text, chance }) {
  const line = element("p", { className: "guess" }, element("span", {}, text), element("span", {}, percent(chance)));
  line.style.setProperty("--chance", `${100 * chance}%`);
  return line;
}
