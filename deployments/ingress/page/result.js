// The card that shows a run: its answer, and one view of one layer.

import { Attention } from "./attention.js";
import { Block } from "./block.js";
import { hideComparison, showComparison } from "./comparison.js";
import { $, element } from "./dom.js";
import { pointAtDepth } from "./layers.js";
import { Lens } from "./lens.js";
import { Overlay, RAMP_GRADIENT } from "./overlay.js";
import { showRequest } from "./request.js";
import { Components, Similarity } from "./similarity.js";
import { Steer } from "./steer.js";

// Every view has `points` and `scene(point)`. One that reads the model also has `layers` and `tap(point)`, and the
// scene of one that intervenes has a `comparison`. A view with a `slider` name keeps its own layer, and opens on its
// `firstPoint()`; the others share a layer.
const VIEWS = { attention: Attention, lens: Lens, similarity: Similarity, components: Components, block: Block, steer: Steer };
const FIRST_DEPTH = 0.75;

export class Result {
  #attempt;
  #needsKey;
  #overlay = new Overlay($("map"), $("labels"), {
    onPick: (position) => this.#change(() => this.#view.pickPatch(position), () => this.#revealPatch()),
    onMark: (indices) => this.#change(() => this.#view.mark(indices)),
  });
  #run;
  #views = {};
  #name;
  #pickedPoints = new Map();

  // `attempt` runs an action, and tells it whether it is still the latest.
  constructor(attempt, needsKey) {
    this.#attempt = attempt;
    this.#needsKey = needsKey;
    $("ramp").style.background = RAMP_GRADIENT;
    $("views").addEventListener("change", (event) => this.#change(() => this.#switchTo(event.target.value)));
    const pickPoint = () => this.#change(() => this.#pickedPoints.set(this.#view.slider, this.#view.points[$("layer").value]));
    $("layer").addEventListener("input", () => {
      const point = this.#view.points[$("layer").value];
      $("layer-name").textContent = $("layer").ariaValueText = point;
      if (this.#view.layers?.has(point)) pickPoint();
    });
    $("layer").addEventListener("change", pickPoint);
  }

  clear() {
    this.#run = undefined;
    $("result").hidden = $("view").hidden = $("request").hidden = true;
    $("empty").hidden = false;
    hideComparison();
  }

  async show(run, isLatest) {
    const { model, words } = run, redraw = () => this.#change(undefined, () => this.#revealMap());
    // Without an answer, an intervention has nothing to change.
    const offered = Object.entries(VIEWS).filter(([, View]) => View.pointsOf(model).length && (words.length || !View.needsAnswer));
    this.#run = run;
    this.#views = Object.fromEntries(offered.map(([name, View]) => [name, new View(run, redraw)]));
    if (!this.#views[this.#name]) this.#name = offered[0][0];
    $("answer").replaceChildren(...words.flatMap((word, i) => this.#wordNodes(word, i)));
    $("answer").classList.toggle("cut", run.isCut);
    $("answer-box").hidden = !words.length;
    $("cut").hidden = !run.isCut;
    $("cut-at").textContent = `The answer was cut off at ${run.newTokens} tokens.`;
    $("empty").hidden = true;
    $("result").hidden = false;
    await this.#draw(isLatest);
  }

  get takesPhoto() {
    return Boolean(this.#run && this.#view.pickPhoto);
  }

  pickPhoto(file) {
    this.#change(() => this.#view.pickPhoto(file));
  }

  get #view() {
    return this.#views[this.#name];
  }

  #switchTo(name) {
    this.#name = name;
    $("layer-name").textContent = ""; // The lens takes a while to choose one.
    hideComparison();
  }

  // `reveal` scrolls to what the action changed.
  #change(action, reveal) {
    this.#attempt(async (isLatest) => {
      action?.();
      await this.#draw(isLatest);
      if (isLatest()) reveal?.();
    });
  }

  #revealMap() {
    // An intervention's result is its answer, which stays in sight.
    if ($("edited-box").hidden) document.querySelector("figure").scrollIntoView({ block: "nearest" });
  }

  #revealPatch() {
    this.#revealMap();
    $("patch").scrollIntoView({ block: "nearest" });
    this.#overlay.revealChosen();
  }

  #wordNodes(word, index) {
    const [, space, text] = word.text.match(/^(\s*)(.*)$/s);
    if (!text) return index ? [space] : [];
    const button = element("button", { value: index }, text);
    button.addEventListener("click", () => this.#change(() => this.#pickWord(word), () => this.#revealMap()));
    return index ? [space, button] : [button];
  }

  #pickWord(word) {
    // Only a click on a word that is shown as picked takes the pick back.
    if (this.#view.word === word && this.#view.unpickWord) return this.#view.unpickWord();
    if (!this.#view.pickWord) this.#switchTo(this.#views.attention ? "attention" : "similarity");
    this.#view.pickWord(word);
  }

  async #draw(isLatest) {
    const run = this.#run, view = this.#view;
    let point, scene;
    this.#showControls();
    try {
      const wanted = await this.#wantedPoint();
      if (!isLatest()) return;
      point = this.#nearestPoint(wanted);
      this.#showLayer(point);
      scene = await view.scene(point);
    } catch (error) {
      // The last map would pass for this one.
      if (isLatest()) $("view").hidden = $("request").hidden = true;
      throw error;
    }
    if (!isLatest()) return;
    this.#showScene(scene, point);
    if (scene.comparison) $("request").hidden = true;
    const request = scene.comparison ? await showComparison(run, scene.comparison, isLatest) : { name: this.#name, tap: view.tap(point) };
    const { image, prompt, newTokens } = run;
    if (request && isLatest()) showRequest({ ...request, image, prompt, newTokens, needsKey: this.#needsKey() });
  }

  #showScene(scene, point) {
    const run = this.#run, { chosen } = this.#view, [before, subject, after = ""] = scene.title;
    $("title").replaceChildren(before, element("span", { id: "chosen" }, subject), `${after}, ${scene.place ?? `at ${point}`}`);
    $("scroller").hidden = this.takesPhoto;
    $("second-drop").hidden = !this.takesPhoto;
    if (scene.colours) this.#overlay.draw(run, scene, chosen);
    $("scale").hidden = !scene.scale;
    [$("low").textContent, $("high").textContent] = scene.scale ?? [];
    $("about").textContent = scene.about;
    // Putting a control back would take the keyboard's focus from it.
    if (!scene.options?.isConnected) $("options").replaceChildren(scene.options ?? "");
    const picked = run.cells.findIndex((cell) => cell.position === chosen), cell = run.cells[picked];
    const details = cell && scene.describe ? [element("h2", {}, `Patch ${cell.row}, ${cell.column}`), ...scene.describe(picked)] : [];
    $("patch").replaceChildren(...(scene.details ?? details));
    $("view").hidden = false;
  }

  #wantedPoint() {
    const { layers } = this.#run.model, picked = this.#pickedPoints.get(this.#view.slider);
    return layers.includes(picked) ? picked : (this.#view.firstPoint?.() ?? pointAtDepth(layers, FIRST_DEPTH));
  }

  // A view may lack the wanted layer, as Attention lacks `final`.
  #nearestPoint(wanted) {
    const { layers } = this.#run.model, distance = (point) => Math.abs(layers.indexOf(point) - layers.indexOf(wanted));
    return this.#view.points.toSorted((a, b) => distance(a) - distance(b))[0];
  }

  #showControls() {
    const { points, word } = this.#view;
    $("layer").max = points.length - 1;
    for (const radio of $("views").querySelectorAll("input")) {
      radio.checked = radio.value === this.#name;
      radio.disabled = !this.#views[radio.value];
    }
    for (const button of $("answer").children) button.ariaPressed = this.#run.words[button.value] === word;
  }

  #showLayer(point) {
    $("layer").value = this.#view.points.indexOf(point);
    $("layer-name").textContent = $("layer").ariaValueText = point;
  }
}
