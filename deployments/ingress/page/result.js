// The card that shows a run: its answer, and one view of one layer.

import { Attention } from "./attention.js";
import { $, element } from "./dom.js";
import { Lens } from "./lens.js";
import { Overlay, RAMP_GRADIENT } from "./overlay.js";
import { showRequest } from "./request.js";
import { Components, Similarity } from "./similarity.js";

// A view has `points`, `layers`, `tap(point)`, `scene(point)` and `pickPatch(position)`, and may have `pickWord(word)`.
const VIEWS = { attention: Attention, lens: Lens, similarity: Similarity, components: Components };
const FIRST_DEPTH = 0.75;

export class Result {
  #attempt;
  #needsKey;
  #overlay = new Overlay($("map"), $("labels"), (position) => this.#change(() => this.#view.pickPatch(position)));
  #run;
  #views = {};
  #name;
  #point;

  // `attempt` runs an action, and tells it whether it is still the latest.
  constructor(attempt, needsKey) {
    this.#attempt = attempt;
    this.#needsKey = needsKey;
    $("ramp").style.background = RAMP_GRADIENT;
    $("views").addEventListener("change", (event) => this.#change(() => (this.#name = event.target.value)));
    $("layer").addEventListener("input", () => {
      const point = this.#view.points[$("layer").value];
      $("layer-name").textContent = $("layer").ariaValueText = point;
      if (this.#view.layers.has(point)) this.#change(() => (this.#point = point));
    });
    $("layer").addEventListener("change", () => this.#change(() => (this.#point = this.#view.points[$("layer").value])));
  }

  clear() {
    this.#run = undefined;
    $("result").hidden = $("view").hidden = $("request").hidden = true;
    $("empty").hidden = false;
  }

  async show(run, isLatest) {
    const { model, words } = run, offered = Object.entries(VIEWS).filter(([, View]) => View.pointsOf(model).length);
    this.#run = run;
    this.#views = Object.fromEntries(offered.map(([name, View]) => [name, new View(run, () => this.#change())]));
    if (!this.#views[this.#name]) this.#name = offered[0][0];
    if (!model.layers.includes(this.#point)) this.#point = model.layers[Math.round((model.layers.length - 1) * FIRST_DEPTH)];
    $("answer").replaceChildren(...words.flatMap((word, i) => this.#wordNodes(word, i)));
    $("answer-box").hidden = !words.length;
    $("cut").hidden = !run.isCut;
    $("cut-at").textContent = `The answer was cut off at ${run.newTokens} tokens.`;
    $("empty").hidden = true;
    $("result").hidden = false;
    await this.#draw(isLatest);
  }

  get #view() {
    return this.#views[this.#name];
  }

  #change(action) {
    this.#attempt((isLatest) => {
      action?.();
      return this.#draw(isLatest);
    });
  }

  #wordNodes(word, index) {
    const [, space, text] = word.text.match(/^(\s*)(.*)$/s);
    if (!text) return index ? [space] : [];
    const button = element("button", { value: index }, text);
    button.addEventListener("click", () => this.#change(() => {
      if (!this.#view.pickWord) this.#name = this.#views.attention ? "attention" : "similarity";
      this.#view.pickWord(word);
    }));
    return index ? [space, button] : [button];
  }

  async #draw(isLatest) {
    const run = this.#run, view = this.#view, point = this.#showControls();
    const scene = await view.scene(point).catch((error) => {
      // The last map would pass for this one.
      if (isLatest()) $("view").hidden = $("request").hidden = true;
      throw error;
    });
    if (!isLatest()) return;
    const [before, subject, after = ""] = scene.title;
    $("title").replaceChildren(before, element("span", { id: "chosen" }, subject), `${after}, at ${point}`);
    this.#overlay.draw(run, scene, view.chosen);
    $("scale").hidden = !scene.scale;
    [$("low").textContent, $("high").textContent] = scene.scale ?? [];
    $("about").textContent = scene.about;
    // Putting a control back would take the keyboard's focus from it.
    if (!scene.options?.isConnected) $("options").replaceChildren(scene.options ?? "");
    const picked = run.cells.findIndex((cell) => cell.position === view.chosen), cell = run.cells[picked];
    const details = cell && scene.describe ? [element("h2", {}, `Patch ${cell.row}, ${cell.column}`), ...scene.describe(picked)] : [];
    $("patch").replaceChildren(...details);
    $("view").hidden = false;
    const { image, prompt, newTokens } = run;
    showRequest({ image, prompt, newTokens, name: this.#name, tap: view.tap(point), needsKey: this.#needsKey() });
  }

  // Returns the view's layer that is nearest to the one last picked.
  #showControls() {
    const { points, word } = this.#view, { model: { layers }, words } = this.#run;
    const distance = (point) => Math.abs(layers.indexOf(point) - layers.indexOf(this.#point));
    const [point] = points.toSorted((a, b) => distance(a) - distance(b));
    $("layer").max = points.length - 1;
    $("layer").value = points.indexOf(point);
    $("layer-name").textContent = $("layer").ariaValueText = point;
    for (const radio of $("views").querySelectorAll("input")) {
      radio.checked = radio.value === this.#name;
      radio.disabled = !this.#views[radio.value];
    }
    for (const button of $("answer").children) button.ariaPressed = words[button.value] === word;
    return point;
  }
}
