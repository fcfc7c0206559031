// Joins the page's controls to the service. Text from the user or the model is only ever set as text.

import { Overlay, RAMP_GRADIENT, heat } from "./overlay.js";
import { Run } from "./run.js";
import { Service } from "./service.js";
import { SNIPPETS } from "./snippets.js";
import { dot, scale } from "./vectors.js";

const $ = (id) => document.getElementById(id);
const service = new Service();
const similarityMap = new Overlay($("similarity"), choose);
const componentMap = new Overlay($("pca"), choose);

let model, image, run, layer, chosen;
let latestLoad = 0;

async function connect() {
  service.key = $("key").value;
  try {
    model = await service.json("v1/taps");
  } catch (error) {
    if (error.status !== 401) throw error;
    $("key-field").hidden = false;
    throw new Error(service.key ? "This API key is wrong." : "This service needs its API key.");
  }
  const blocks = Object.keys(model.points).filter((point) => /^layer\.\d+$/.test(point));
  model.layers = ["embed", ...blocks, "final"].filter((point) => point in model.points);
  $("model").textContent = model.model;
  $("layer").max = model.layers.length - 1;
  $("layer").value = Math.round($("layer").max * 0.75);
  if (!model.can_generate) $("new-tokens").value = $("new-tokens").max = 0;
}

async function openImage(file) {
  if (!file) return;
  const picture = new Image(), reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => reader.addEventListener("loadend", resolve));
  picture.src = reader.result;
  await picture.decode().catch(() => {
    throw new Error(`This browser cannot show ${file.name}; use a JPEG, PNG or WebP image.`);
  });
  image = { name: file.name, dataUrl: reader.result, picture };
  $("preview").src = image.dataUrl;
  $("preview").hidden = $("run").disabled = false;
  $("invitation").hidden = true;
}

async function ask() {
  if (!model || service.key !== $("key").value) await connect();
  run = new Run(service, model, { image, prompt: $("prompt").value, newTokens: $("new-tokens").valueAsNumber });
  chosen = undefined;
  await loadLayer();
}

async function loadLayer() {
  const load = ++latestLoad, point = model.layers[$("layer").value];
  $("layer-name").textContent = point;
  setBusy(true);
  try {
    const loaded = await run.layer(point);
    if (load !== latestLoad) return;
    layer = { ...loaded, run };
    showLayer();
  } finally {
    if (load === latestLoad) setBusy(false);
  }
}

function setBusy(busy) {
  document.querySelector("main").ariaBusy = busy;
  $("run").disabled = busy;
  $("run").textContent = busy ? "Running…" : "Run";
}

function showLayer() {
  $("empty").hidden = true;
  $("result").hidden = $("request").hidden = false;
  $("answer-box").hidden = !layer.answer;
  $("answer").textContent = layer.answer.trim();
  // The last token generated never goes through the model, so it has no row.
  const textPositions = [...layer.patches.keys()].filter((position) => layer.patches[position][0] < 0);
  $("tokens").replaceChildren(...textPositions.map(tokenButton));
  choose(chosen < layer.vectors.length ? chosen : layer.promptLength - 1);
  showSnippet();
}

function tokenButton(position) {
  const button = document.createElement("button");
  button.textContent = tokenLabel(position);
  button.title = `position ${position}`;
  button.value = position;
  button.classList.toggle("generated", position >= layer.promptLength);
  button.addEventListener("click", () => choose(position));
  return button;
}

function tokenLabel(position) {
  const [, , row, column] = layer.patches[position];
  if (row >= 0) return `patch ${row}, ${column}`;
  return layer.tokens[position].replaceAll("\n", "↵").trim() || "␣";
}

function choose(position) {
  chosen = position;
  $("chosen").textContent = tokenLabel(position);
  for (const button of $("tokens").children) button.ariaPressed = Number(button.value) === position;

  const { cells, vectors, components } = layer;
  const cosines = cells.map((cell) => dot(vectors[cell.position], vectors[position]));
  // A patch's likeness to itself would flatten the rest of the scale.
  const range = scale(cosines.filter((_, i) => cells[i].position !== position));
  $("low").textContent = range.low.toFixed(2);
  $("high").textContent = range.high.toFixed(2);
  similarityMap.draw(layer, cosines.map((cosine) => heat(range.of(cosine))), position);

  const channels = components.map((scores) => scores.map(scale(scores, 0.03).of));
  componentMap.draw(layer, cells.map((_, i) => channels.map((channel) => 255 * channel[i])), position);
}

function showSnippet() {
  const language = document.querySelector("[name=language]:checked").value;
  $("copy").textContent = "Copy";
  $("snippet").textContent = SNIPPETS[language]({
    url: new URL(".", location).href.slice(0, -1),
    needsKey: Boolean(service.key),
    fileName: layer.run.image.name,
    prompt: layer.run.prompt,
    newTokens: layer.run.newTokens,
    tap: `${layer.point}:all`,
  });
}

async function copySnippet() {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText($("snippet").textContent);
  } else {
    // Browsers offer the clipboard API only on loopback and over TLS.
    getSelection().selectAllChildren($("snippet"));
    document.execCommand("copy");
  }
  $("copy").textContent = "Copied";
}

async function attempt(action) {
  $("error").hidden = true;
  try {
    await action();
  } catch (error) {
    $("error").textContent = error.message;
    $("error").hidden = false;
  }
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(ask);
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("run").click();
});
$("key").addEventListener("change", () => attempt(connect));
$("file").addEventListener("change", () => attempt(() => openImage($("file").files[0])));
$("layer").addEventListener("input", () => ($("layer-name").textContent = model.layers[$("layer").value]));
$("layer").addEventListener("change", () => attempt(loadLayer));
$("request").addEventListener("change", showSnippet);
$("copy").addEventListener("click", () => attempt(copySnippet));
document.addEventListener("paste", (event) => attempt(() => openImage(event.clipboardData.files[0])));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  attempt(() => openImage(event.dataTransfer.files[0]));
});

$("ramp").style.background = RAMP_GRADIENT;
attempt(connect);
