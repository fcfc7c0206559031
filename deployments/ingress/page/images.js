// The images that a user chooses, drops or pastes. Each is `{ file }`, and gains `dataUrl` and `picture` once loaded.

// The service decodes the picture, so that it is shown as the model gets it.
export async function loadImage(service, image) {
  if (image.picture) return;
  [image.dataUrl, image.picture] = await Promise.all([readDataUrl(image.file), service.picture(image.file)]);
}

function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(new Error(`${file.name} cannot be read. Choose it again.`)));
    reader.readAsDataURL(file);
  });
}

// Shows a picture in a drop zone. Without one, the zone shows its invitation.
export function showPreview(zone, picture) {
  const canvas = zone.querySelector("canvas");
  canvas.hidden = !picture;
  zone.querySelector("span").hidden = Boolean(picture);
  if (!picture) return;
  Object.assign(canvas, { width: picture.width, height: picture.height });
  canvas.getContext("2d").drawImage(picture, 0, 0);
}

export function onFileChosen(input, open) {
  input.addEventListener("change", () => {
    if (input.files.length) open(input.files[0]);
    input.value = ""; // Or choosing the same file again is no change.
  });
}

// Returns the pasted file, unless it is only the picture that an office program adds to copied text.
export function pastedFile(clipboard) {
  const [file] = clipboard.files, text = clipboard.getData("text/plain").trim();
  if (!file || !text) return file;
  // A file manager adds the file's name as text, and a browser may add an image's address.
  const isName = text.split(/[\r\n]/)[0].endsWith(file.name);
  const { body } = new DOMParser().parseFromString(clipboard.getData("text/html"), "text/html");
  const isAddress = /^[a-z]+:\S+$/.test(text) && !body.textContent.trim();
  return isName || isAddress ? file : undefined;
}
