// A view's request as a command or a program. Whatever the user typed stays text in both.

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
// Every escape that JSON writes means the same in Python.
const python = JSON.stringify;

// While a program is busy, a terminal cuts off a pasted line of more than 1,024 characters.
const wrapped = (base64) => base64.match(/.{1,960}/g).join("\n");
const numberLines = (values) => values.map((value) => Number(value.toPrecision(9))).join(",").replace(/(.{900}.*?,)/g, "$1\n");

// Each of `files` has a `name`, which holds no quote or backslash, and `base64` if the code holds the image itself.
export const SNIPPETS = {
  curl({ url, needsKey, files: [file], prompt, name, tap, newTokens, edits = [], direction }) {
    // -F would read a prompt that starts with @ or < as a file's name, and end a name at ; or a comma.
    const source = file.base64 ? "-" : `"./${file.name}"`;
    const command = [
      `curl -sS --fail-with-body ${shell(`${url}/v1/features`)}`,
      ...(needsKey ? ['-H "Authorization: Bearer $VLMTAP_API_KEY"'] : []),
      // JSON shows the edited answer, as output_text.
      ...(edits.length ? [] : [`-H 'Accept: application/x-safetensors' -o ${name}.safetensors`]),
      `-F ${shell(`images=@${source}`)} -F ${shell(`taps=${name}=${tap}`)} -F max_new_tokens=${newTokens}`,
      ...edits.map((edit) => `--form-string ${shell(`edits=${edit}`)}`),
      ...(direction ? [`--form-string 'tensors={"${direction.name}": [\n${numberLines(direction.values)}\n]}'`] : []),
      `--form-string ${shell(`prompt=${prompt}`)}`,
    ].join(" \\\n  ");
    return file.base64 ? `base64 -d <<'_IMAGE' | ${command}\n${wrapped(file.base64)}\n_IMAGE\n` : `${command}\n`;
  },

  // The >>> prompt needs a blank line after a block, and a line break after the last line.
  python({ url, needsKey, files, prompt, name, tap, newTokens, edits, direction }) {
    const image = (file) => (file.base64 ? `base64.b64decode("""\n${wrapped(file.base64)}\n""")` : python(`./${file.name}`));
    return [
      ...(files[0].base64 ? ["import base64", ""] : []),
      "import vlmtap",
      "",
      `image = ${image(files[0])}`,
      ...(direction ? [`second_image = ${image(files[1])}`] : []),
      `prompt = ${python(prompt)}`,
      `with vlmtap.Client(${python(url)}) as client:${needsKey ? "  # reads VLMTAP_API_KEY" : ""}`,
      ...(direction ? [
        "    first, second = [",
        `        client.extract(one, prompt=prompt, taps=[${python(`mean=${direction.tap}`)}]).features["mean"]`,
        "        for one in (image, second_image)",
        "    ]",
      ] : []),
      "    record = client.extract(",
      "        image,",
      "        prompt=prompt,",
      `        taps=[${python(`${name}=${tap}`)}],`,
      ...(edits ? [`        edits=[${edits.map((edit) => python(edit)).join(",\n               ")}],`] : []),
      ...(direction ? [`        tensors={${python(direction.name)}: second - first},`] : []),
      `        max_new_tokens=${newTokens},`,
      "    )",
      "",
      "print(record.output_text)",
      ...(edits ? [] : [`print(record.grid(${python(name)}).shape)  # [..., columns, patch rows, patch columns]`]),
      "",
    ].join("\n");
  },
};
