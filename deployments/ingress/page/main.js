// Joins the page's form to the service.

import { $ } from "./dom.js";
import { loadImage, onFileChosen, pastedFile, showPreview } from "./images.js";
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
  forgetRun();
  image = { file };
  showPreview($("drop"));
  $("run").disabled = false;
  attempt(prepare);
}

// While a view asks for a second photo, that is what a pasted or dropped file is.
function openAnywhere(file) {
  if (result.takesPhoto) result.pickPhoto(file);
  else openImage(file);
}

async function prepare() {
  const own = image;
  await connect();
  if (!own) return;
  await loadImage(service, own);
  if (own === image) showPreview($("drop"), own.picture);
}

async function ask(isLatest, prompt = $("prompt").value) {
  forgetRun();
  $("run").textContent = "Running…";
  await prepare();
  if (!isLatest()) return;
  const own = new Run(service, model, { image, prompt, newTokens: $("new-tokens").valueAsNumber });
  run = own;
  await own.start();
  if (!isLatest()) return;
  await result.show(own, isLatest);
  // On a narrow screen the result is below the form.
  if (isLatest() && $("result").offsetTop > $("ask").offsetTop) $("result").scrollIntoView();
}

// It continues the answer that is shown, even if the form holds another prompt by now.
function writeMore() {
  $("new-tokens").value = Math.min(2 * run.newTokens, model.limits.max_tokens - run.promptLength);
  attempt((isLatest) => ask(isLatest, run.prompt));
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
  // A refused edit is quoted with all of its positions, which would bury the reason.
  $("error").textContent = error.message.replace(/((?:\d+,){5})[\d,]{20,}/g, "$1…");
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
onFileChosen($("file"), openImage);
onFileChosen($("second-file"), (file) => result.pickPhoto(file));
$("more").addEventListener("click", writeMore);
$("copy").addEventListener("click", () => copyRequest().catch(showError));
document.addEventListener("paste", (event) => {
  const file = pastedFile(event.clipboardData);
  if (!file) return;
  event.preventDefault();
  openAnywhere(file);
});
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  const [file] = event.dataTransfer.files;
  if (file) ($("ask").contains(event.target) ? openImage : openAnywhere)(file);
});

attempt(prepare);
