// One image and prompt, the answer to them, and where the image's tokens lie.

import { loadImage } from "./images.js";
import { overviewCells } from "./overlay.js";
import { pieces, tokenText, words } from "./words.js";

export class Run {
  #service;
  #stop = new AbortController();
  #record;
  #edited;

  constructor(service, model, { image, prompt, newTokens }) {
    this.#service = service;
    Object.assign(this, { model, image, prompt, newTokens });
  }

  async start() {
    const { points } = this.model;
    const point = Object.keys(points).find((name) => points[name].per_token && /^(embed|final|layer\.\d+)$/.test(name));
    if (!point) throw new Error("The page needs the decoder's layers. Start the service with no --tap, or add --tap final.");
    this.layoutPoint = point;
    this.#record = await this.#ask(this.#question, [`layout=${point}:all+cols[..1]`]);
    const [answer, view] = await Promise.all([this.#readAnswer(this.#record), this.#service.json("v1/image-view")]);
    Object.assign(this, answer, { view });
    // The last token generated never goes through the model, so it has no row here.
    this.patches = this.#record.rows("layout.patches");
    this.cells = overviewCells(this.patches, this.view);
    if (!this.cells.length) throw new Error("This model does not say which patch each image token stands for.");
    this.isTiled = this.patches.filter(([, , row]) => row >= 0).length > this.cells.length;
  }

  cancel() {
    this.#stop.abort();
  }

  loadImage(image) {
    return loadImage(this.#service, image);
  }

  async detokenize(ids) {
    const size = this.model.limits.max_tokens, bytes = [];
    for (let at = 0; at < ids.length; at += size) {
      const reply = await this.#service.json("v1/detokenize", { token_ids: ids.slice(at, at + size) });
      reply.bytes.forEach((token) => bytes.push(token));
    }
    return bytes;
  }

  // More taps of the same tokens. Giving the answer as a prompt takes one step, and cannot change it.
  async tap(taps) {
    const { prompt_token_ids: given, output_token_ids: written } = this.#record;
    if (!this.model.default_edits.length) {
      return this.#ask({ prompt_token_ids: [...given, ...written.slice(0, -1)] }, taps);
    }
    // An edit may tell generated tokens from the prompt's, so these must be generated again.
    const record = await this.#ask(this.#question, taps);
    if (String(record.output_token_ids) !== String(written)) throw new Error("The model gave another answer this time. Run it again.");
    return record;
  }

  // Taps of the prompt alone, with this image or another.
  tapPrompt(image, taps) {
    return this.#ask({ images: [image.dataUrl], prompt: this.prompt }, taps);
  }

  // The question with an intervention. A request's edits replace the service's own, so it repeats those.
  editedRequest({ edits, direction }) {
    return { name: "edited", tap: `${this.layoutPoint}:last+cols[..1]`, edits: [...this.model.default_edits, ...edits], direction };
  }

  // The answer to an edited request. Asking for another one cancels it, so that the service stops generating.
  editedAnswer({ name, tap, edits, direction }) {
    const fields = { ...this.#question, edits, tensors: direction && { [direction.name]: direction.values } };
    const key = JSON.stringify(fields);
    if (key !== this.#edited?.key) {
      this.#edited?.stop.abort();
      const stop = new AbortController(), signal = AbortSignal.any([stop.signal, this.#stop.signal]);
      const own = { key, stop };
      own.answer = this.#ask(fields, [`${name}=${tap}`], signal).then((record) => this.#readAnswer(record)).catch((error) => {
        own.key = undefined;
        throw error;
      });
      this.#edited = own;
    }
    return this.#edited.answer;
  }

  async #readAnswer({ prompt_token_ids: given, output_token_ids: written, output_text: text }) {
    const tokens = await this.detokenize([...given, ...written]), last = tokenText(tokens.at(-1));
    const ended = written.length > 0 && /^<.+>$/.test(last) && !text.endsWith(last);
    return {
      tokens,
      promptLength: given.length,
      isCut: written.length > 0 && written.length === this.newTokens && !ended,
      words: words(pieces(tokens, given.length, tokens.length - ended)),
    };
  }

  get #question() {
    return { prompt: this.prompt, max_new_tokens: this.newTokens };
  }

  #ask(fields, taps, signal = this.#stop.signal) {
    return this.#service.features({ images: [this.image.dataUrl], ...fields, taps }, signal);
  }
}
