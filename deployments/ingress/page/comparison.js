// The answer with an intervention, beside the answer without it.

import { $, element } from "./dom.js";

export function hideComparison() {
  $("edited-box").hidden = true;
  $("result").classList.remove("comparing");
  showAnswer([], "");
}

// Returns the edited request once its answer is shown, or nothing if the user has yet to choose an intervention.
export async function showComparison(run, { heading, hint, intervention }, isLatest) {
  $("edited-box").hidden = false;
  $("result").classList.add("comparing");
  $("edited-title").textContent = heading;
  if (!intervention) return showAnswer([], hint);
  $("edited-note").textContent = "Running…";
  try {
    const request = run.editedRequest(await intervention());
    if (!isLatest()) return;
    const answer = await run.editedAnswer(request);
    if (isLatest()) showDifference(run, answer);
    return request;
  } catch (error) {
    // The last answer would pass for this one.
    if (isLatest()) showAnswer([], "");
    throw error;
  }
}

// Highlights the edited answer from its first word that differs.
function showDifference(original, { words, isCut }) {
  const texts = words.map((word, i) => (i ? word.text : word.text.trimStart()));
  const differing = words.findIndex((word, i) => word.text !== original.words[i]?.text);
  if (differing >= 0) {
    showAnswer([texts.slice(0, differing).join(""), element("mark", {}, texts.slice(differing).join(""))], "", isCut);
  } else {
    showAnswer(texts, words.length === original.words.length ? "The answer is the same." : "The answer ends sooner.", isCut);
  }
}

function showAnswer(nodes, note, isCut = false) {
  $("edited").replaceChildren(...nodes);
  $("edited").classList.toggle("cut", isCut);
  $("edited-note").textContent = note;
}
