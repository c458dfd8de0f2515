// Replays recorded calls in onnxruntime-web's WebAssembly: NODE_MODULES DIRECTORY
import { readFileSync, readdirSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";

const [packages, directory] = process.argv.slice(2);
const ort = createRequire(join(packages, "any.js"))("onnxruntime-web");
ort.env.wasm.numThreads = 1;
const elements = { float32: Number, int64: BigInt, bool: Number };

const outputs = {};
for (const file of readdirSync(directory).filter((name) => name.endsWith(".cpu.onnx"))) {
  const name = file.split(".")[0];
  const session = await ort.InferenceSession.create(readFileSync(join(directory, file)));
  const recorded = JSON.parse(readFileSync(join(directory, `${name}.json`), "utf8"));
  for (const [call, inputs] of Object.entries(recorded)) {
    const feed = {};
    for (const input of session.inputNames) {
      const { dtype, data, shape } = inputs[input];
      feed[input] = new ort.Tensor(dtype, data.map(elements[dtype]), shape);
    }
    for (const [output, x] of Object.entries(await session.run(feed))) {
      outputs[`${call} ${output}`] = { data: Array.from(x.data, Number), shape: x.dims };
    }
  }
  await session.release();
}
console.log(JSON.stringify(outputs));
