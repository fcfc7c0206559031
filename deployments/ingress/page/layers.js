// One kind of tap, layer by layer. A request costs a pass through the model, so it brings the neighbours too.

export class Layers {
  #run;
  #tap;
  #atOnce;
  #records = new Map();

  // Of `run`, it uses only `model` and `tap(taps)`.
  constructor(run, points, tap, atOnce) {
    this.points = points;
    this.#run = run;
    this.#tap = tap;
    this.#atOnce = Math.max(Math.min(Math.floor(atOnce), run.model.limits.max_taps), 1);
  }

  has(point) {
    return this.#records.has(point);
  }

  // `rows()` gives the tap's rows, and `rows(".positions")` and so on its other parts.
  async load(point) {
    if (!this.has(point)) this.#fetchAround(point);
    const record = await this.#records.get(point).catch((error) => {
      if (error.status !== 413 || this.#atOnce === 1) throw error;
      this.#atOnce = 1;
      this.#fetchAround(point);
      return this.#records.get(point);
    });
    return (part = "") => record.rows(columnOf(point) + part);
  }

  #fetchAround(point) {
    const distance = (other) => Math.abs(this.points.indexOf(other) - this.points.indexOf(point));
    const wanted = this.points
      .filter((other) => other === point || !this.has(other))
      .sort((a, b) => distance(a) - distance(b))
      .slice(0, this.#atOnce);
    const fetching = this.#run.tap(wanted.map((one) => `${columnOf(one)}=${this.#tap(one)}`)).catch((error) => {
      wanted.forEach((one) => this.#records.delete(one));
      throw error;
    });
    wanted.forEach((one) => this.#records.set(one, fetching));
  }
}

// `depth` is 0 for the first point and 1 for the last.
export const pointAtDepth = (points, depth) => points[Math.round((points.length - 1) * depth)];

const columnOf = (point) => point.replaceAll(".", "_");
