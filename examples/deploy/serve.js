// Predicts in Node.js, with onnxruntime-node.
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-node";
import { loadClassifier } from "./sides.js";

const readBuildFile = (name) => readFileSync(new URL(`build/${name}`, import.meta.url));
const model = await loadClassifier(ort, readBuildFile("model.onnx"));
const club = JSON.parse(readBuildFile("club.json"));
for (const { id, side, probability } of await model.predict(club)) {
  console.log(`${id}\t${side}\t${probability.toFixed(4)}`);
}
