// The card that shows a view's request as code.

import { $, element } from "./dom.js";
import { SNIPPETS } from "./snippets.js";

// A terminal takes long over a larger paste.
const MOST_EMBEDDED_BYTES = 300e3;
// Three or more lines that hold nothing but base64 or numbers.
const DATA_LINES = /((?:^[A-Za-z0-9+/=.,-]{60,}\n){2,}[A-Za-z0-9+/=.,-]+)/m;

let shown;

export function showRequest(request) {
  const language = document.querySelector("[name=language]:checked").value, second = request.direction?.image;
  if (request.image !== shown?.image || second !== shown.direction?.image) {
    // A browser knows no file's folder, and a pasted image has none.
    $("embed").checked = request.image.file.size + (second?.file.size ?? 0) <= MOST_EMBEDDED_BYTES;
  }
  shown = request;
  // Python computes a direction from both images, while curl is given its numbers.
  const files = [fileOf(request.image), ...(second && language === "python" ? [fileOf(second, "second_")] : [])];
  for (const link of $("files").children) URL.revokeObjectURL(link.href);
  $("files").replaceChildren(...files.flatMap((file) => [" and ", saveLink(file)]).slice(1));
  $("file-note").hidden = $("embed").checked;
  $("request").hidden = false;
  $("copy").textContent = "Copy";
  const code = SNIPPETS[language]({ ...request, url: new URL(".", location).href.slice(0, -1), files });
  // Data is folded to one line, but is still selected and copied whole.
  const parts = code.split(DATA_LINES).map((part, i) => (i % 2 ? element("span", { className: "folded" }, part) : part));
  $("snippet").replaceChildren(...parts);
}

function fileOf({ file, dataUrl }, prefix = "") {
  return {
    content: file,
    // A browser replaces these in the name of a file that it saves.
    name: prefix + file.name.replace(/["*/:<>?\\|]/g, "_"),
    base64: $("embed").checked ? dataUrl.slice(dataUrl.lastIndexOf(",") + 1) : undefined,
  };
}

function saveLink({ content, name }) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  return element("a", { href, download: name }, name);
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
