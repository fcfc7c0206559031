// Drawing one colour, and perhaps a word, for each patch over the picture.

import { element } from "./dom.js";

const LONGEST_SIDE = 960;
const RAMP = [[12, 8, 38], [84, 20, 110], [181, 48, 95], [246, 128, 40], [252, 240, 150]];
// Where patches hold words or are marked, the picture is stretched until they are no flatter or narrower than this.
const FLATTEST_PATCH = 2, NARROWEST_PATCH = 0.5;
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

export function gridSize(cells) {
  return { rows: 1 + Math.max(...cells.map((cell) => cell.row)), columns: 1 + Math.max(...cells.map((cell) => cell.column)) };
}

export class Overlay {
  #canvas;
  #labels;
  #cells = [];
  #chosen;
  #run;
  #scene = {};
  #picture;
  #dragStart;

  // `onPick` gets a patch's position. In a scene with `marking`, `onMark` gets the indices of cells.
  constructor(canvas, labels, { onPick, onMark }) {
    this.#canvas = canvas;
    this.#labels = labels;
    const pick = (cell) => {
      if (!cell) return;
      this.#chosen = cell;
      onPick(cell.position);
    };
    canvas.addEventListener("click", (event) => this.#scene.marking || pick(this.#cellAt(event)));
    canvas.addEventListener("keydown", (event) => {
      const from = this.#chosen;
      if (Object.hasOwn(STEPS, event.key)) {
        event.preventDefault();
        const [down, across] = STEPS[event.key];
        pick(this.#cells.find((cell) => !from || (cell.row === from.row + down && cell.column === from.column + across)));
      } else if (this.#scene.marking && from && [" ", "Enter"].includes(event.key)) {
        event.preventDefault();
        onMark([this.#cells.indexOf(from)]);
      }
    });
    canvas.addEventListener("pointerdown", (event) => {
      if (!this.#scene.marking || event.button) return;
      this.#dragStart = this.#cellAt(event);
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (this.#dragStart) this.#paint(this.#dragged(event));
      canvas.title = this.#scene.numbers?.[this.#cells.indexOf(this.#cellAt(event))] ?? "";
    });
    canvas.addEventListener("pointerup", (event) => {
      if (this.#dragStart) onMark(this.#dragged(event).map((cell) => this.#cells.indexOf(cell)));
    });
    canvas.addEventListener("lostpointercapture", () => (this.#dragStart = undefined));
  }

  // A scene has a colour for each cell, and may have `labels` (words) or `numbers` to write on them.
  draw(run, scene, chosen) {
    const canvas = this.#canvas, { labels, numbers, marking } = scene;
    const { size, picture } = placePicture(run, Boolean(labels || marking));
    [canvas.width, canvas.height] = size;
    [this.#run, this.#scene, this.#picture] = [run, scene, picture];
    this.#cells = layOut(run.cells, run.view.fit, ...size);
    this.#chosen = this.#cells.find(({ position }) => position === chosen);
    this.#paint(this.#chosen ? [this.#chosen] : []);

    canvas.classList.toggle("marking", Boolean(marking));
    const frame = canvas.parentElement.style;
    frame.setProperty("--aspect", canvas.width / canvas.height);
    // Words need room, so on a fine grid the map grows and scrolls.
    frame.setProperty("--words-across", labels ? canvas.width / this.#cells[0].box[2] : 0);
    this.#labels.className = labels ? "words" : "numbers";
    this.#labels.replaceChildren(...(labels ?? numbers ?? []).map((text, i) => this.#label(text, this.#cells[i].box)));
  }

  // On a map that scrolls, the arrow keys may have reached a patch that is out of sight.
  revealChosen() {
    this.#labels.children[this.#cells.indexOf(this.#chosen)]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  #paint(outlined) {
    const canvas = this.#canvas, context = canvas.getContext("2d"), { colours, marking } = this.#scene;
    context.fillStyle = "gray";
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.filter = marking ? "none" : "grayscale(1)";
    context.drawImage(this.#run.image.picture, ...this.#picture);
    context.filter = "none";
    Object.assign(context, { strokeStyle: "rgba(255, 255, 255, 0.3)", lineWidth: 1 });
    this.#cells.forEach(({ box }, i) => {
      context.fillStyle = colours[i];
      context.fillRect(...box);
      if (marking) context.strokeRect(...box);
    });
    Object.assign(context, { strokeStyle: "white", lineWidth: 5 });
    for (const { box } of outlined) context.strokeRect(...box);
  }

  // A drag that has left the canvas stays at its edge.
  #cellAt({ offsetX, offsetY }) {
    const canvas = this.#canvas;
    const x = clamp((offsetX * canvas.width) / canvas.clientWidth, 0, canvas.width - 1);
    const y = clamp((offsetY * canvas.height) / canvas.clientHeight, 0, canvas.height - 1);
    return this.#cells.find(({ box: [left, top, width, height] }) => x >= left && x < left + width && y >= top && y < top + height);
  }

  #dragged(event) {
    const from = this.#dragStart, to = this.#cellAt(event) ?? from;
    const isBetween = (cell, axis) => (cell[axis] - from[axis]) * (cell[axis] - to[axis]) <= 0;
    return this.#cells.filter((cell) => isBetween(cell, "row") && isBetween(cell, "column"));
  }

  #label(text, [left, top, width, height]) {
    const label = element("span", {}, text), canvas = this.#canvas;
    const across = (length) => `${(100 * length) / canvas.width}cqw`;
    Object.assign(label.style, { left: across(left), top: across(top), width: across(width), lineHeight: across(height) });
    label.style.setProperty("--fitting", across(Math.min(0.5 * height, (1.6 * width) / text.length)));
    return label;
  }
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// Returns the canvas's size and the picture's box on it. If patches need room, the canvas holds only what the model saw.
function placePicture({ image: { picture }, view, cells }, needsRoom) {
  const aspect = picture.width / picture.height, { rows, columns } = gridSize(cells);
  const fitted = (shape) => [Math.min(shape, 1), Math.min(1 / shape, 1)].map((side) => Math.max(Math.round(side * LONGEST_SIDE), 1));
  const centred = (size, [width, height]) => ({ size, picture: [(size[0] - width) / 2, (size[1] - height) / 2, width, height] });
  // A model that pads has patches beside the picture, and they get attention too.
  if (view.fit === "pad") return centred(fitted(1), fitted(aspect));
  if (view.fit === "crop" && needsRoom) {
    return centred(fitted(1), [Math.max(aspect, 1) * LONGEST_SIDE, Math.max(1 / aspect, 1) * LONGEST_SIDE]);
  }
  const size = fitted(needsRoom ? clamp(aspect, (NARROWEST_PATCH * columns) / rows, (FLATTEST_PATCH * columns) / rows) : aspect);
  return centred(size, size);
}

function layOut(cells, fit, width, height) {
  const side = fit === "crop" ? Math.min(width, height) : undefined;
  // Whole pixels, or seams show between patches.
  const edges = (length, count) => (i) => Math.round((length - (side ?? length)) / 2 + (i * (side ?? length)) / count);
  const { rows, columns } = gridSize(cells), x = edges(width, columns), y = edges(height, rows);
  return cells.map((cell) => {
    const { row, column } = cell;
    return { ...cell, box: [x(column), y(row), x(column + 1) - x(column), y(row + 1) - y(row)] };
  });
}
