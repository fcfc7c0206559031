// The card that shows a view's request as code.

import { $ } from "./dom.js";
import { SNIPPETS } from "./snippets.js";

// A terminal takes long over a larger paste.
const MOST_EMBEDDED_BYTES = 300e3;

let shown;

export function showRequest(request) {
  const { image } = request;
  // A browser replaces these in the name of a file that it saves.
  const fileName = image.file.name.replace(/["*/:<>?\\|]/g, "_");
  if (image !== shown?.image) {
    // A browser knows no file's folder, and a pasted image has none.
    $("embed").checked = image.file.size <= MOST_EMBEDDED_BYTES;
    URL.revokeObjectURL($("save").href);
    $("save").href = URL.createObjectURL(new Blob([image.file], { type: "application/octet-stream" }));
    $("save").download = $("save").textContent = fileName;
  }
  shown = request;
  const embeds = $("embed").checked, language = document.querySelector("[name=language]:checked").value;
  $("request").hidden = false;
  $("file-note").hidden = embeds;
  $("copy").textContent = "Copy";
  $("snippet").textContent = SNIPPETS[language]({
    ...request,
    url: new URL(".", location).href.slice(0, -1),
    fileName,
    base64: embeds ? image.dataUrl.slice(image.dataUrl.lastIndexOf(",") + 1) : undefined,
  });
}

export async function copyRequest() {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText($("snippet").textContent);
  } else {
    // Browsers offer the clipboard API only on loopback and over TLS.
    getSelection().selectAllChildren($("snippet"));
    document.execCommand("copy");
  }
  $("copy").textContent = "Copied";
}

$("request").addEventListener("change", () => showRequest(shown));
