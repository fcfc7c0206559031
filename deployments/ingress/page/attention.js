// Where the model looked as it chose a word.

import { element, percent } from "./dom.js";
import { Layers } from "./layers.js";
import { heat } from "./overlay.js";
import { scale } from "./vectors.js";
import { visible } from "./words.js";

const CLIPPED = 0.02;

export class Attention {
  #run;
  #layers = new Map();
  #head = "";
  #options;

  static pointsOf(model) {
    return model.layers.filter((point) => `${point}.attention` in model.points);
  }

  constructor(run, redraw) {
    this.#run = run;
    this.points = Attention.pointsOf(run.model);
    const heads = run.model.points[`${this.points[0]}.attention`].width;
    const choices = Array.from({ length: heads }, (_, head) => new Option(head, head));
    const select = element("select", { id: "head" }, new Option("mean of all", ""), ...choices);
    select.addEventListener("change", () => {
      this.#head = select.value;
      redraw();
    });
    this.#options = element("label", { className: "row" }, "Head", select);
  }

  pickWord(word) {
    this.word = word;
  }

  unpickWord() {
    this.word = undefined;
  }

  pickPatch(position) {
    this.chosen = position;
  }

  // A token is chosen at the position before it.
  tap(point) {
    const { words, promptLength } = this.#run;
    const start = this.word?.start ?? promptLength, end = (this.word ?? words.at(-1))?.end ?? promptLength + 1;
    return `${point}.attention[${start - 1}..${end - 1}]:image`;
  }

  get layers() {
    if (!this.#layers.has(this.word)) {
      const taps = new Map(this.points.map((point) => [point, this.tap(point)]));
      this.#layers.set(this.word, new Layers(this.#run, this.points, (point) => taps.get(point), Infinity));
    }
    return this.#layers.get(this.word);
  }

  async scene(point) {
    const rows = await this.layers.load(point), { cells, words } = this.#run;
    const weigh = (heads) => (this.#head === "" ? sum(heads) / heads.length : heads[this.#head]);
    const positions = rows(".positions"), weightAt = new Map(rows().map((heads, i) => [positions[i][0], weigh(heads)]));
    const weights = cells.map((cell) => weightAt.get(cell.position));
    // A few patches soak up attention whatever the word, and would leave the rest dark.
    const { high } = scale(weights, CLIPPED), range = scale([0, high]);
    const onImage = sum([...weightAt.values()]), shown = sum(weights);
    const subject = this.word ? `“${visible(this.word.text)}”` : words.length ? "the whole answer" : "its next token";
    return {
      title: ["Where it looked for ", subject],
      colours: weights.map((weight) => heat(range.of(weight))),
      scale: ["0%", `${high < Math.max(...weights) ? "≥ " : ""}${percent(high)}`],
      about:
        `${percent(onImage)} of the attention went to the image` +
        (percent(shown) === percent(onImage) ? "" : `, and ${percent(shown)} to the overview of it that is shown here`) +
        ". The rest went to the text.",
      options: this.#options,
      describe: (i) => [element("p", {}, `${percent(weights[i])} of the attention`)],
    };
  }
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
