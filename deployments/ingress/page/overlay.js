// Drawing one colour, and perhaps a word, for each patch over the picture.

import { element } from "./dom.js";

const LONGEST_SIDE = 960;
const RAMP = [[12, 8, 38], [84, 20, 110], [181, 48, 95], [246, 128, 40], [252, 240, 150]];
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

export const RAMP_GRADIENT = `linear-gradient(to right, ${RAMP.map((colour) => `rgb(${colour})`)})`;

export const tint = (channels) => `rgba(${channels}, 0.62)`;

export function heat(share) {
  const place = share * (RAMP.length - 1), stop = Math.min(Math.floor(place), RAMP.length - 2);
  return tint(RAMP[stop].map((low, channel) => low + (RAMP[stop + 1][channel] - low) * (place - stop)));
}

// The patches of the tile that shows the whole picture, each with its token's position.
export function overviewCells(patches, view) {
  const cells = patches
    .map(([, tile, row, column], position) => ({ tile, row, column, position }))
    .filter((cell) => cell.row >= 0);
  const tile = view.tile === "first" ? 0 : cells.at(-1)?.tile;
  return cells.filter((cell) => cell.tile === tile);
}

export class Overlay {
  #canvas;
  #labels;
  #cells = [];
  #chosen;

  constructor(canvas, labels, onPick) {
    this.#canvas = canvas;
    this.#labels = labels;
    const pick = (cell) => {
      if (!cell) return;
      this.#chosen = cell;
      onPick(cell.position);
    };
    canvas.addEventListener("click", (event) => {
      const x = (event.offsetX * canvas.width) / canvas.clientWidth;
      const y = (event.offsetY * canvas.height) / canvas.clientHeight;
      pick(this.#cells.find(({ box: [left, top, width, height] }) =>
        x >= left && x < left + width && y >= top && y < top + height));
    });
    canvas.addEventListener("keydown", (event) => {
      if (!Object.hasOwn(STEPS, event.key)) return;
      event.preventDefault();
      const [down, across] = STEPS[event.key], from = this.#chosen;
      pick(this.#cells.find((cell) => !from || (cell.row === from.row + down && cell.column === from.column + across)));
    });
  }

  draw({ image: { picture }, view, cells }, { colours, labels }, chosen) {
    const canvas = this.#canvas, context = canvas.getContext("2d");
    const zoom = LONGEST_SIDE / Math.max(picture.width, picture.height);
    const [width, height] = [picture.width, picture.height].map((side) => Math.max(Math.round(side * zoom), 1));
    // A model that pads has patches beside the picture, and they get attention too.
    [canvas.width, canvas.height] = view.fit === "pad" ? [LONGEST_SIDE, LONGEST_SIDE] : [width, height];
    context.fillStyle = "gray";
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.filter = "grayscale(1)";
    context.drawImage(picture, (canvas.width - width) / 2, (canvas.height - height) / 2, width, height);
    context.filter = "none";

    this.#cells = layOut(cells, view.fit, canvas.width, canvas.height);
    this.#cells.forEach(({ box }, i) => {
      context.fillStyle = colours[i];
      context.fillRect(...box);
    });
    context.strokeStyle = "white";
    context.lineWidth = 5;
    this.#chosen = this.#cells.find(({ position }) => position === chosen);
    if (this.#chosen) context.strokeRect(...this.#chosen.box);

    const frame = canvas.parentElement.style;
    frame.setProperty("--aspect", canvas.width / canvas.height);
    // Words need room, so on a fine grid the map grows and scrolls.
    frame.setProperty("--words-across", labels ? canvas.width / this.#cells[0].box[2] : 0);
    this.#labels.replaceChildren(...(labels ?? []).map((text, i) => this.#label(text, this.#cells[i].box)));
  }

  #label(text, [left, top, width, height]) {
    const label = element("span", {}, text), canvas = this.#canvas;
    const across = (length) => `${(100 * length) / canvas.width}cqw`;
    const fitting = across(Math.min(0.5 * height, (1.6 * width) / text.length));
    Object.assign(label.style, {
      left: across(left),
      top: across(top),
      width: across(width),
      lineHeight: across(height),
      fontSize: `clamp(9px, ${fitting}, 14px)`,
    });
    return label;
  }
}

function layOut(cells, fit, width, height) {
  const side = fit === "crop" ? Math.min(width, height) : undefined;
  // Whole pixels, or seams show between patches.
  const edges = (length, count) => (i) => Math.round((length - (side ?? length)) / 2 + (i * (side ?? length)) / count);
  const x = edges(width, 1 + Math.max(...cells.map((cell) => cell.column)));
  const y = edges(height, 1 + Math.max(...cells.map((cell) => cell.row)));
  return cells.map((cell) => {
    const { row, column } = cell;
    return { ...cell, box: [x(column), y(row), x(column + 1) - x(column), y(row + 1) - y(row)] };
  });
}
