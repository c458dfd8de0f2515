// The karate model in JavaScript. `ort` is onnxruntime-node or onnxruntime-web.

export async function loadClassifier(ort, bytes) {
  const session = await ort.InferenceSession.create(bytes);
  const { classes } = readMetadata(bytes);
  const classIndices = new Map(classes["member.id"].map((id, code) => [id, code]));
  const createInt64Tensor = (values, shape) =>
    new ort.Tensor("int64", BigInt64Array.from(values, BigInt), shape);

  async function predict({ members, friends }) {
    const rowIndices = new Map(members.map(({ id }, row) => [id, row]));
    const [a, b] = [0, 1].map((endpoint) => friends.map((pair) => rowIndices.get(pair[endpoint])));
    const memberIndices = members.map(({ id }) => classIndices.get(id));
    const { side } = await session.run({
      "member.id": createInt64Tensor(memberIndices, [members.length]),
      // All sources, then all destinations. An undirected edge is listed in both directions.
      "knows.index": createInt64Tensor([...a, ...b, ...b, ...a], [2, 2 * friends.length]),
    });
    const width = side.dims[1];
    return members.map(({ id }, row) => {
      const logits = Array.from(side.data.subarray(row * width, (row + 1) * width));
      const maxLogit = Math.max(...logits);
      const probability = 1 / logits.reduce((sum, logit) => sum + Math.exp(logit - maxLogit), 0);
      return { id, side: classes.side[logits.indexOf(maxLogit)], probability };
    });
  }
  return { classNames: classes.side, predict };
}

// Reads the gnnspec metadata. The JavaScript runtimes do not expose model metadata, so this
// parses it: field 14 of the ONNX protobuf holds entries with a key (1) and a value (2).
function readMetadata(bytes) {
  const decoder = new TextDecoder();
  for (const [fieldNumber, entry] of parseFields(bytes)) {
    const pair = new Map(fieldNumber === 14 ? parseFields(entry) : []);
    if (decoder.decode(pair.get(1)) === "gnnspec") return JSON.parse(decoder.decode(pair.get(2)));
  }
  throw new Error("the ONNX file has no `gnnspec` metadata entry");
}

function* parseFields(bytes) {
  let offset = 0;
  function readVarint() {
    for (let value = 0, scale = 1; ; scale *= 128) {
      value += (bytes[offset] & 127) * scale;
      if (!(bytes[offset++] & 128)) return value;
    }
  }
  while (offset < bytes.length) {
    const [tag, length] = [readVarint(), readVarint()];
    if (tag % 8 === 2) yield [tag >> 3, bytes.subarray(offset, (offset += length))];
  }
}
