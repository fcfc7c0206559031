// Steering: the answer when the image's tokens are moved towards those of a second photo.

import { $, element } from "./dom.js";
import { showPreview } from "./images.js";
import { Layers, pointAtDepth } from "./layers.js";

// Early enough that the text has yet to read the image.
const FIRST_DEPTH = 0.28;
const TENSOR = "to_second_photo";

// These stay from one run to the next.
const chosen = { photo: undefined, strength: 1 };

export class Steer {
  static needsAnswer = true;
  slider = "steer";
  #run;
  #options;
  #means = new WeakMap();

  // Nothing reads the image's rows after `final`.
  static pointsOf(model) {
    return model.layers.filter((point) => point !== "final");
  }

  constructor(run, redraw) {
    this.#run = run;
    this.points = Steer.pointsOf(run.model);
    const input = element("input", { id: "strength", type: "range", min: -2, max: 4, step: 0.25, value: chosen.strength });
    const shown = element("output", {}, chosen.strength);
    input.addEventListener("input", () => (shown.value = input.value));
    input.addEventListener("change", () => {
      chosen.strength = input.valueAsNumber;
      redraw();
    });
    this.#options = element("label", { className: "row" }, "Strength", input, shown);
  }

  firstPoint() {
    return pointAtDepth(this.points, FIRST_DEPTH);
  }

  pickPhoto(file) {
    chosen.photo = { file };
  }

  async scene(point) {
    const { photo, strength } = chosen;
    showPreview($("second-drop"), photo?.picture);
    return {
      title: ["Steering towards ", "a second photo"],
      about:
        "The direction is the second photo's mean image row minus the first's, at this layer. " +
        "It is multiplied by the strength and added to every image token.",
      options: this.#options,
      comparison: {
        heading: `Steered with strength ${strength}`,
        hint: "Choose a second photo.",
        intervention: photo && (() => this.#intervention(point, photo, strength)),
      },
    };
  }

  async #intervention(point, photo, strength) {
    await this.#run.loadImage(photo);
    if (photo === chosen.photo) showPreview($("second-drop"), photo.picture);
    const [from, to] = await Promise.all([this.#run.image, photo].map((image) => this.#mean(image, point)));
    return {
      edits: [`${point}:image+add[${TENSOR},${strength}]`],
      direction: { name: TENSOR, values: to.map((value, i) => Math.fround(value - from[i])), image: photo, tap: meanTap(point) },
    };
  }

  async #mean(image, point) {
    if (!this.#means.has(image)) {
      const source = { model: this.#run.model, tap: (taps) => this.#run.tapPrompt(image, taps) };
      this.#means.set(image, new Layers(source, this.points, meanTap, Infinity));
    }
    return (await this.#means.get(image).load(point))().map(([value]) => value);
  }
}

const meanTap = (point) => `${point}:image:mean`;
