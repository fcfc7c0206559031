// Joins the page's form to the service.

import { $ } from "./dom.js";
import { copyRequest } from "./request.js";
import { Result } from "./result.js";
import { Run } from "./run.js";
import { Service } from "./service.js";

const service = new Service();
const result = new Result(attempt, () => Boolean(service.key));

let model, image, run;
let latest = 0;

async function connect() {
  service.key = $("key").value;
  // Asked at each run, since the service may have been restarted with another model.
  const found = await service.json("v1/taps").catch((error) => {
    if (error.status !== 401) throw error;
    $("key-field").hidden = false;
    throw new Error(service.key ? "This API key is wrong." : "This service needs its API key.");
  });
  const blocks = Object.keys(found.points).filter((point) => /^layer\.\d+$/.test(point));
  model = { ...found, layers: ["embed", ...blocks, "final"].filter((point) => point in found.points) };
  $("model").textContent = model.model;
  $("edits").hidden = !model.default_edits.length;
  $("edits").textContent = `This service edits every run: ${model.default_edits.join(", ")}`;
  $("new-tokens").max = model.can_generate ? model.limits.max_tokens : 0;
  if (!model.can_generate) $("new-tokens").value = 0;
}

function forgetRun() {
  run?.cancel();
  result.clear();
}

function openImage(file) {
  if (!file) return;
  forgetRun();
  image = { file };
  $("preview").hidden = true;
  $("invitation").hidden = $("run").disabled = false;
  attempt(prepare);
}

// The service decodes the picture, so that it is shown as the model gets it.
async function prepare() {
  const own = image;
  await connect();
  if (!own || own.picture) return;
  [own.dataUrl, own.picture] = await Promise.all([readDataUrl(own.file), service.picture(own.file)]);
  if (own !== image) return;
  Object.assign($("preview"), { width: own.picture.width, height: own.picture.height, hidden: false });
  $("preview").getContext("2d").drawImage(own.picture, 0, 0);
  $("invitation").hidden = true;
}

function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(new Error(`${file.name} cannot be read. Choose it again.`)));
    reader.readAsDataURL(file);
  });
}

async function ask(isLatest) {
  forgetRun();
  $("run").textContent = "Running…";
  await prepare();
  if (!isLatest()) return;
  const own = new Run(service, model, { image, prompt: $("prompt").value, newTokens: $("new-tokens").valueAsNumber });
  run = own;
  await own.start();
  if (!isLatest()) return;
  await result.show(own, isLatest);
  // On a narrow screen the result is below the form.
  if (isLatest() && $("result").offsetTop > $("ask").offsetTop) $("result").scrollIntoView();
}

function writeMore() {
  $("prompt").value = run.prompt;
  $("new-tokens").value = Math.min(2 * run.newTokens, model.limits.max_tokens - run.promptLength);
  attempt(ask);
}

// Only the latest action may show a result or an error.
async function attempt(action) {
  const own = ++latest, isLatest = () => own === latest, main = document.querySelector("main");
  $("error").hidden = true;
  main.ariaBusy = true;
  try {
    await action(isLatest);
  } catch (error) {
    if (isLatest()) showError(error);
  } finally {
    if (isLatest()) {
      main.ariaBusy = false;
      $("run").textContent = "Run";
    }
  }
}

function showError(error) {
  $("error").textContent = error.message;
  $("error").hidden = false;
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(ask);
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("run").click();
});
$("key").addEventListener("change", () => attempt(prepare));
$("file").addEventListener("change", () => {
  openImage($("file").files[0]);
  $("file").value = ""; // Or choosing the same file again is no change.
});
$("more").addEventListener("click", writeMore);
$("copy").addEventListener("click", () => copyRequest().catch(showError));
document.addEventListener("paste", (event) => openImage(event.clipboardData.files[0]));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  openImage(event.dataTransfer.files[0]);
});

attempt(prepare);
