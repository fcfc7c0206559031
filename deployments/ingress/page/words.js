// From tokens, which may hold only a part of a character, to what a person reads.

const SEGMENTER = new Intl.Segmenter(undefined, { granularity: "word" });
const LONGEST_CHARACTER = 4;

function decoded(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(Uint8Array.from(bytes));
  } catch {
    return null;
  }
}

// Bytes that make no character are written as Python writes them.
export function tokenText(bytes) {
  let text = "";
  for (let at = 0; at < bytes.length; ) {
    const size = [1, 2, 3, 4].find((count) => decoded(bytes.slice(at, at + count)) !== null);
    text += size ? decoded(bytes.slice(at, at + size)) : `\\x${bytes[at].toString(16)}`;
    at += size ?? 1;
  }
  return text;
}

// A token's text for a label, where it must not be blank.
export function visible(text) {
  const shown = text.replaceAll("\n", "↵").replaceAll("\t", "⇥").trim();
  return shown || (text ? "␣" : "∅");
}

// The shortest runs of the tokens from `start` to `end` that hold whole characters.
export function pieces(tokens, start, end) {
  const found = [];
  for (let at = start; at < end; at = found.at(-1).end) {
    let stop = at + 1;
    // Each token may both finish one character and begin the next.
    const most = Math.min(end, at + 4 * LONGEST_CHARACTER);
    while (stop <= most && decoded(tokens.slice(at, stop).flat()) === null) stop++;
    if (stop > most) stop = at + 1;
    found.push({ start: at, end: stop, text: tokenText(tokens.slice(at, stop).flat()) });
  }
  return found;
}

// Pieces joined into words, each with the space before it.
export function words(parts) {
  const whole = parts.map((part) => part.text).join("");
  const starts = new Set(Array.from(SEGMENTER.segment(whole), (segment) => segment.index));
  const found = [];
  let offset = 0;
  for (const part of parts) {
    const last = found.at(-1);
    if (last && (!starts.has(offset) || last.text === " ")) Object.assign(last, { end: part.end, text: last.text + part.text });
    else found.push({ ...part });
    offset += part.text.length;
  }
  return found;
}
