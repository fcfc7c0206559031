// One image and prompt, and the layers fetched for them so far.

import { overviewCells } from "./overlay.js";
import { principalScores, unit } from "./vectors.js";

const FETCH_BYTES = 96e6;
const USUAL_ROWS = 1024;

export class Run {
  #service;
  #model;
  #records = new Map();
  #rows = USUAL_ROWS;

  constructor(service, model, { image, prompt, newTokens }) {
    this.#service = service;
    this.#model = model;
    Object.assign(this, { image, prompt, newTokens });
  }

  // All that the page shows of one layer.
  async layer(point) {
    const { record, tokens, view } = await this.#reply(point);
    const column = columnOf(point);
    const patches = record.rows(`${column}.patches`), vectors = record.rows(column).map(unit);
    const cells = overviewCells(patches, view);
    if (!cells.length) throw new Error("this model does not say which patch each image token stands for");
    return {
      point, tokens, patches, vectors, cells, view,
      picture: this.image.picture,
      answer: record.output_text,
      promptLength: record.prompt_token_ids.length,
      components: principalScores(cells.map((cell) => vectors[cell.position]), 3),
    };
  }

  async #reply(point) {
    if (!this.#records.has(point)) this.#fetchAround(point);
    try {
      return await this.#records.get(point);
    } catch (error) {
      if (error.status !== 413) throw error;
      // The prompt may be far longer than usual, and one layer still fit.
      this.#rows = Infinity;
      this.#fetchAround(point);
      return this.#records.get(point);
    }
  }

  // A request costs a pass through the model, so it brings as many neighbouring layers as are cheap to hold.
  #fetchAround(point) {
    const { layers, points, dtype, limits } = this.#model;
    const layerBytes = this.#rows * points[point].width * (dtype === "float32" ? 4 : 2);
    const fitting = Math.floor(Math.min(FETCH_BYTES, limits.max_reply_mb * 1e6) / layerBytes);
    const distance = (other) => Math.abs(layers.indexOf(other) - layers.indexOf(point));
    const wanted = layers
      .filter((other) => other === point || !this.#records.has(other))
      .sort((a, b) => distance(a) - distance(b))
      .slice(0, Math.max(Math.min(fitting, limits.max_taps), 1));
    const fetching = this.#fetch(wanted).catch((error) => {
      wanted.forEach((one) => this.#records.delete(one));
      throw error;
    });
    wanted.forEach((one) => this.#records.set(one, fetching));
  }

  async #fetch(points) {
    const record = await this.#service.features({
      images: [this.image.dataUrl],
      prompt: this.prompt,
      max_new_tokens: this.newTokens,
      taps: points.map((point) => `${columnOf(point)}=${point}:all`),
    });
    const ids = [...record.prompt_token_ids, ...record.output_token_ids];
    this.#rows = ids.length;
    const { tokens } = await this.#service.json("v1/detokenize", { token_ids: ids });
    return { record, tokens, view: await this.#service.json("v1/image-view") };
  }
}

const columnOf = (point) => point.replace(".", "_");
