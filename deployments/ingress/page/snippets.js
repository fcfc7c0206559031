// A view's request as a command or a program. Whatever the user typed stays text in both.

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
// Every escape that JSON writes means the same in Python.
const python = JSON.stringify;

// `base64` is the image itself. Without it, the code reads `fileName`, which holds no quote or backslash.
export const SNIPPETS = {
  curl({ url, needsKey, fileName, base64, prompt, name, tap, newTokens }) {
    // -F would read a prompt that starts with @ or < as a file's name, and end a name at ; or a comma.
    const file = base64 ? "-" : `"./${fileName}"`;
    const command = [
      `curl -sS --fail-with-body ${shell(`${url}/v1/features`)}`,
      ...(needsKey ? ['-H "Authorization: Bearer $VLMTAP_API_KEY"'] : []),
      `-H 'Accept: application/x-safetensors' -o ${name}.safetensors`,
      `-F ${shell(`images=@${file}`)} -F ${shell(`taps=${name}=${tap}`)} -F max_new_tokens=${newTokens}`,
      `--form-string ${shell(`prompt=${prompt}`)}`,
    ].join(" \\\n  ");
    return base64 ? `base64 -d <<'_IMAGE' | ${command}\n${base64.match(/.{1,76}/g).join("\n")}\n_IMAGE` : command;
  },

  python({ url, needsKey, fileName, base64, prompt, name, tap, newTokens }) {
    return `${base64 ? "import base64\n\n" : ""}import vlmtap

image = ${base64 ? `base64.b64decode(${python(base64)})` : python(`./${fileName}`)}
with vlmtap.Client(${python(url)}) as client:${needsKey ? "  # reads VLMTAP_API_KEY" : ""}
    record = client.extract(
        image,
        prompt=${python(prompt)},
        taps=[${python(`${name}=${tap}`)}],
        max_new_tokens=${newTokens},
    )
print(record.output_text)
print(record.grid(${python(name)}).shape)  # [..., columns, patch rows, patch columns]`;
  },
};
