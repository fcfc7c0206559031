// Calls to the service that this page came from.

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class Service {
  key = "";

  async json(path, body) {
    return JSON.parse(await (await this.#call(path, { body: JSON.stringify(body) })).text());
  }

  async features(body, signal) {
    const reply = await this.#call("v1/features", { body: JSON.stringify(body), signal }, "application/x-safetensors");
    return readRecord(await reply.arrayBuffer());
  }

  async picture(file) {
    return createImageBitmap(await this.#call("v1/picture", { body: file }, "image/jpeg"));
  }

  async #call(path, { body, signal }, accept = "application/json") {
    const headers = { Accept: accept, "Content-Type": body instanceof Blob ? "application/octet-stream" : "application/json" };
    if (this.key) headers.Authorization = `Bearer ${this.key}`;
    const request = new Request(path, { method: body ? "POST" : "GET", headers, body, signal });
    const response = await fetch(request).catch(unreachable), content = await response.blob().catch(unreachable);
    if (response.ok) return content;
    const isOurs = response.headers.get("Content-Type") === "application/json";
    const message = isOurs ? JSON.parse(await content.text()).error?.message : undefined;
    throw new Refusal(response.status, message ?? `The service answered ${response.status}. Check that it is still running.`);
  }
}

function unreachable(error) {
  if (error.name === "AbortError") throw error;
  throw new Error(`No answer from ${location.host}. Check that vlmtap serve is still running, then try again.`);
}

// A safetensors reply. Tensors are widened when asked for, since most layers are never looked at.
function readRecord(buffer) {
  const size = Number(new DataView(buffer).getBigUint64(0, true));
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 8, size)));
  const rows = (name) => {
    const { dtype, shape: [count, width = 1], data_offsets: [start, end] } = header[name];
    const values = DECODERS[dtype](buffer.slice(8 + size + start, 8 + size + end));
    return Array.from({ length: count }, (_, row) => values.subarray(row * width, (row + 1) * width));
  };
  return { ...JSON.parse(header.__metadata__.record), rows };
}

const DECODERS = {
  I32: (bytes) => new Int32Array(bytes),
  F32: (bytes) => new Float32Array(bytes),
  BF16: (bytes) => new Float32Array(new Uint32Array(new Uint16Array(bytes)).map((bits) => bits << 16).buffer),
  F16: (bytes) => new Float32Array(new Uint16Array(bytes)).map(fromHalf),
};

function fromHalf(bits) {
  const sign = bits >> 15 ? -1 : 1, exponent = (bits >> 10) & 31, fraction = (bits & 1023) / 1024;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}
