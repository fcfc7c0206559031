// The logit lens: the words that the output head reads in each patch, at an earlier layer.

import { bar, element, percent } from "./dom.js";
import { Layers } from "./layers.js";
import { tokenText, visible } from "./words.js";

const TOP = 5;
// Each row is multiplied by the whole vocabulary.
const ROWS_AT_ONCE = 1024;
// To choose its first layer, the lens reads this many patches, at as many of the last layers as one request brings.
const SAMPLED_PATCHES = 64;
// Three letters, or one character of a script in which that can be a word.
const WORD = /\p{L}{3}|[\p{sc=Han}\p{sc=Hangul}]/u;
const LISTED_WORDS = 8;
const GOLDEN_ANGLE = 137.5;

export class Lens {
  slider = "lens";
  #run;
  #firstPoint;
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

  // In most layers nearly every patch reads as punctuation or "and". This finds the layer with the most different words.
  async firstPoint() {
    if (this.#firstPoint) return this.#firstPoint;
    const late = this.points.slice(-Math.min(Math.ceil(this.points.length / 2), ROWS_AT_ONCE / SAMPLED_PATCHES));
    const sampled = new Layers(this.#run, late, (point) => this.tap(point, `/sample${SAMPLED_PATCHES}`), late.length);
    const layers = this.#run.cells.length <= SAMPLED_PATCHES ? this.layers : sampled, topIds = new Map();
    for (const point of late.toReversed()) topIds.set(point, (await layers.load(point))(".indices").map(([id]) => id));
    await this.#learnTexts([...topIds.values()].flat());
    const counts = late.map((point) => new Set(topIds.get(point).map((id) => this.#texts.get(id)).filter((text) => WORD.test(text))).size);
    return (this.#firstPoint = late[counts.indexOf(Math.max(...counts))]);
  }

  pickPatch(position) {
    this.chosen = position;
  }

  tap(point, narrowing = "") {
    const { cells, patches } = this.#run;
    const isWhole = cells.length === patches.filter(([image]) => image >= 0).length;
    const rows = isWhole ? "image" : `${cells[0].position}..${cells.at(-1).position + 1}`;
    return `${point}:${rows}${narrowing}${point === "final" ? "" : "+norm"}+logits+softmax+top${TOP}`;
  }

  async scene(point) {
    const rows = await this.layers.load(point), ids = rows(".indices"), chances = rows();
    await this.#learnTexts(ids.flatMap((row) => [...row]));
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
      describe: (i) => guesses[i].map(({ text, chance }) => bar(text, percent(chance), chance)),
    };
  }

  async #learnTexts(ids) {
    const unknown = [...new Set(ids)].filter((id) => !this.#texts.has(id));
    (await this.#run.detokenize(unknown)).forEach((bytes, i) => this.#texts.set(unknown[i], visible(tokenText(bytes))));
  }

  // A word keeps its colour from layer to layer.
  #colour(text, opacity) {
    if (!this.#hues.has(text)) this.#hues.set(text, this.#hues.size * GOLDEN_ANGLE);
    return `oklch(0.42 0.11 ${this.#hues.get(text)} / ${opacity})`;
  }
}
