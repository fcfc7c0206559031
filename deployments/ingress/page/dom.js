// Text from the user or the model is only ever set as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A line with a bar behind it, which fills this share of its width.
export function bar(name, value, share) {
  const line = element("p", { className: "guess" }, element("span", {}, name), element("span", {}, value));
  line.style.setProperty("--share", `${100 * share}%`);
  return line;
}

export const percent = (share) => `${(100 * share).toFixed(share < 0.01 ? 2 : 1)}%`;
