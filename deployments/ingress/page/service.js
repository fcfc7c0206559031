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
    return (await this.#call(path, body)).json();
  }

  async features(body) {
    const response = await this.#call("v1/features", body, "application/x-safetensors");
    return readRecord(await response.arrayBuffer());
  }

  async #call(path, body, accept = "application/json") {
    const headers = { Accept: accept, "Content-Type": "application/json" };
    if (this.key) headers.Authorization = `Bearer ${this.key}`;
    const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) });
    if (response.ok) return response;
    const reply = await response.json().catch(() => null);
    throw new Refusal(response.status, reply?.error?.message ?? `the service answered ${response.status}`);
  }
}

// A safetensors reply. Tensors are widened when asked for, since most layers are never looked at.
function readRecord(buffer) {
  const size = Number(new DataView(buffer).getBigUint64(0, true));
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 8, size)));
  const rows = (name) => {
    const { dtype, shape: [count, width], data_offsets: [start, end] } = header[name];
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
