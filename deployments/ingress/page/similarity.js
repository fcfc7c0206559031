// The two views of the rows themselves: their likeness to one row, and their principal components.

import { bar, element } from "./dom.js";
import { Layers } from "./layers.js";
import { heat, tint } from "./overlay.js";
import { dot, principalScores, scale, unit } from "./vectors.js";
import { pieces, visible } from "./words.js";

const FETCH_BYTES = 96e6;
const LISTED_PATCHES = 5;
const streams = new WeakMap();

class StreamView {
  static pointsOf(model) {
    return model.layers;
  }

  constructor(run) {
    const { layers, points, dtype, limits } = run.model;
    if (!streams.has(run)) {
      const layerBytes = run.patches.length * points[layers[0]].width * (dtype === "float32" ? 4 : 2);
      streams.set(run, new Layers(run, layers, this.tap, Math.min(FETCH_BYTES, limits.max_reply_mb * 1e6) / layerBytes));
    }
    Object.assign(this, { run, points: layers, layers: streams.get(run) });
  }

  tap(point) {
    return `${point}:all`;
  }

  pickPatch(position) {
    this.chosen = position;
  }

  async vectors(point) {
    return (await this.layers.load(point))().map(unit);
  }
}

export class Similarity extends StreamView {
  #pieces = [];
  #options;

  constructor(run, redraw) {
    super(run);
    this.chosen = run.promptLength - 1;
    const { patches, tokens, promptLength } = run;
    for (const [start, end] of [[0, promptLength], [promptLength, tokens.length]]) {
      const texts = pieces(tokens, start, end).filter((piece) => patches[piece.start]?.[0] < 0);
      this.#pieces.push(...texts);
    }
    const buttons = this.#pieces.map((piece) => {
      const position = this.#lastRow(piece);
      const button = element("button", { value: position, title: `position ${position}` }, visible(piece.text));
      button.classList.toggle("generated", position >= promptLength);
      button.addEventListener("click", () => {
        this.pickPatch(position);
        redraw();
      });
      return button;
    });
    this.#options = element("div", { id: "tokens" }, ...buttons);
  }

  pickWord(word) {
    if (word.start >= this.run.patches.length) throw new Error("The answer's last token never went through the model, so it has no row to compare.");
    this.word = word;
    this.chosen = this.#lastRow(word);
  }

  pickPatch(position) {
    this.word = undefined;
    this.chosen = position;
  }

  async scene(point) {
    const vectors = await this.vectors(point), { cells, patches, promptLength } = this.run, { chosen } = this;
    const cosines = cells.map((cell) => dot(vectors[cell.position], vectors[chosen]));
    // A patch's likeness to itself would flatten the rest of the scale.
    const range = scale(cosines.filter((_, i) => cells[i].position !== chosen));
    const piece = this.#pieces.find(({ start, end }) => start <= chosen && chosen < end);
    const kind = chosen === promptLength - 1 ? "the prompt's last token, " : "the token ";
    for (const button of this.#options.children) button.ariaPressed = Number(button.value) === chosen;
    const nearest = cells
      .map((cell, i) => ({ ...cell, cosine: cosines[i] }))
      .filter((cell) => cell.position !== chosen)
      .sort((a, b) => b.cosine - a.cosine)
      .slice(0, LISTED_PATCHES);
    return {
      title: piece
        ? [`Similarity to ${kind}`, `“${visible(piece.text)}”`]
        : ["Similarity to ", `patch ${patches[chosen][2]}, ${patches[chosen][3]}`],
      colours: cosines.map((cosine) => heat(range.of(cosine))),
      scale: [range.low.toFixed(2), range.high.toFixed(2)],
      numbers: cosines.map((cosine) => cosine.toFixed(2)),
      details: [
        element("h2", {}, "Most similar"),
        ...nearest.map(({ row, column, cosine }) => bar(`patch ${row}, ${column}`, cosine.toFixed(2), Math.max(cosine, 0))),
      ],
      about: "The cosine between each patch and one row. Pick a token or a patch.",
      options: this.#options,
    };
  }

  #lastRow({ end }) {
    return Math.min(end, this.run.patches.length) - 1;
  }
}

export class Components extends StreamView {
  #scores = new Map();

  async scene(point) {
    const { cells } = this.run;
    if (!this.#scores.has(point)) {
      const vectors = await this.vectors(point);
      this.#scores.set(point, principalScores(cells.map((cell) => vectors[cell.position]), 3));
    }
    const components = this.#scores.get(point);
    const channels = components.map((scores) => scores.map(scale(scores, 0.03).of));
    return {
      title: ["The patches' ", "principal components"],
      colours: cells.map((_, i) => tint(channels.map((channel) => 255 * channel[i]))),
      about: "The first three, as red, green and blue. Patches that the model holds alike get like colours.",
      describe: (i) => [element("p", {}, `scores ${components.map((scores) => scores[i].toFixed(2)).join(", ")}`)],
    };
  }
}
