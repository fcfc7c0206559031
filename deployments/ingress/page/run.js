// One image and prompt, the answer to them, and where the image's tokens lie.

import { overviewCells } from "./overlay.js";
import { pieces, tokenText, words } from "./words.js";

export class Run {
  #service;
  #stop = new AbortController();
  #record;

  constructor(service, model, { image, prompt, newTokens }) {
    this.#service = service;
    Object.assign(this, { model, image, prompt, newTokens });
  }

  async start() {
    const { points } = this.model;
    const point = Object.keys(points).find((name) => points[name].per_token && /^(embed|final|layer\.\d+)$/.test(name));
    if (!point) throw new Error("The page needs the decoder's layers. Start the service with no --tap, or add --tap final.");
    this.#record = await this.#ask(this.#question, [`layout=${point}:all+cols[..1]`]);
    const { prompt_token_ids: given, output_token_ids: written, output_text: answer } = this.#record;
    [this.tokens, this.view] = await Promise.all([
      this.detokenize([...given, ...written]),
      this.#service.json("v1/image-view"),
    ]);
    // The last token generated never goes through the model, so it has no row here.
    this.patches = this.#record.rows("layout.patches");
    this.cells = overviewCells(this.patches, this.view);
    if (!this.cells.length) throw new Error("This model does not say which patch each image token stands for.");

    this.promptLength = given.length;
    const last = tokenText(this.tokens.at(-1));
    const ended = written.length > 0 && /^<.+>$/.test(last) && !answer.endsWith(last);
    this.isCut = written.length > 0 && written.length === this.newTokens && !ended;
    this.words = words(pieces(this.tokens, given.length, this.tokens.length - ended));
  }

  cancel() {
    this.#stop.abort();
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

  get #question() {
    return { prompt: this.prompt, max_new_tokens: this.newTokens };
  }

  #ask(fields, taps) {
    return this.#service.features({ images: [this.image.dataUrl], ...fields, taps }, this.#stop.signal);
  }
}
