// The page's request as a command or a program. Whatever the user typed stays text in both.

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
// Every escape that JSON writes means the same in Python.
const python = JSON.stringify;

export const SNIPPETS = {
  curl({ url, needsKey, fileName, prompt, tap, newTokens }) {
    // -F would read a prompt that starts with @ or < as a file's name, and end a name at ; or a comma.
    const file = fileName.replace(/["\\]/g, "\\$&");
    return [
      `curl -sS ${shell(`${url}/v1/features`)}`,
      ...(needsKey ? ['-H "Authorization: Bearer $VLMTAP_API_KEY"'] : []),
      `-F ${shell(`images=@"${file}"`)} -F ${shell(`taps=${tap}`)} -F max_new_tokens=${newTokens}`,
      `--form-string ${shell(`prompt=${prompt}`)}`,
    ].join(" \\\n  ");
  },

  python({ url, needsKey, fileName, prompt, tap, newTokens }) {
    return `import vlmtap

with vlmtap.Client(${python(url)}) as client:${needsKey ? "  # reads VLMTAP_API_KEY" : ""}
    record = client.extract(
        ${python(fileName)},
        prompt=${python(prompt)},
        taps=[${python(tap)}],
        max_new_tokens=${newTokens},
    )
print(record.output_text, record.features)`;
  },
};
