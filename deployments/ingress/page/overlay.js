// Drawing one colour for each patch over the picture.

const LONGEST_SIDE = 960;
const RAMP = [[12, 8, 38], [84, 20, 110], [181, 48, 95], [246, 128, 40], [252, 240, 150]];

export const RAMP_GRADIENT = `linear-gradient(to right, ${RAMP.map((colour) => `rgb(${colour})`)})`;

export function heat(share) {
  const place = share * (RAMP.length - 1), stop = Math.min(Math.floor(place), RAMP.length - 2);
  return RAMP[stop].map((low, channel) => low + (RAMP[stop + 1][channel] - low) * (place - stop));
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
  #boxes = [];

  constructor(canvas, onPick) {
    this.#canvas = canvas;
    canvas.addEventListener("click", (event) => {
      const x = (event.offsetX * canvas.width) / canvas.clientWidth;
      const y = (event.offsetY * canvas.height) / canvas.clientHeight;
      const hit = this.#boxes.find(({ box: [left, top, width, height] }) =>
        x >= left && x < left + width && y >= top && y < top + height);
      if (hit) onPick(hit.position);
    });
  }

  draw({ picture, view, cells }, colours, chosen) {
    const canvas = this.#canvas, context = canvas.getContext("2d");
    const zoom = LONGEST_SIDE / Math.max(picture.width, picture.height);
    canvas.width = Math.ceil(picture.width * zoom);
    canvas.height = Math.ceil(picture.height * zoom);
    context.filter = "grayscale(1)";
    context.drawImage(picture, 0, 0, canvas.width, canvas.height);
    context.filter = "none";

    this.#boxes = layOut(cells, view.fit, canvas.width, canvas.height);
    this.#boxes.forEach(({ box }, i) => {
      context.fillStyle = `rgba(${colours[i]}, 0.62)`;
      context.fillRect(...box);
    });
    context.strokeStyle = "white";
    context.lineWidth = 5;
    const outlined = this.#boxes.find(({ position }) => position === chosen);
    if (outlined) context.strokeRect(...outlined.box);
  }
}

function layOut(cells, fit, width, height) {
  const side = { crop: Math.min(width, height), pad: Math.max(width, height) }[fit];
  // Whole pixels, or seams show between patches.
  const edges = (length, count) => (i) => Math.round((length - (side ?? length)) / 2 + (i * (side ?? length)) / count);
  const x = edges(width, 1 + Math.max(...cells.map((cell) => cell.column)));
  const y = edges(height, 1 + Math.max(...cells.map((cell) => cell.row)));
  return cells.map(({ row, column, position }) => ({
    position,
    box: [x(column), y(row), x(column + 1) - x(column), y(row + 1) - y(row)],
  }));
}
