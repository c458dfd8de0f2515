// Runs the model with onnxruntime-web, and renders its predictions on the graph.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { loadClassifier } from "./sides.js";

const COLOURS = ["#1d5fd1", "#c2410c"];
const [legend, friends, members, status] = ["legend", "friends", "members", "status"].map((id) =>
  document.getElementById(id),
);

function createSvgElement(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

async function fetchBuildFile(name) {
  const response = await fetch(`build/${name}`);
  if (!response.ok) throw new Error(`build/${name} is missing: run prepare.py`);
  return response;
}

function computePositions(club) {
  const scaleAxis = (axis, size) => {
    const values = club.members.map((member) => member[axis]);
    const [low, high] = [Math.min(...values), Math.max(...values)];
    return values.map((value) => 24 + ((value - low) / (high - low)) * (size - 48));
  };
  const [xs, ys] = [scaleAxis("y", 760), scaleAxis("x", 520)];
  return new Map(club.members.map(({ id }, row) => [id, [xs[row], ys[row]]]));
}

async function initializePage() {
  ort.env.wasm.numThreads = 1;
  const club = await (await fetchBuildFile("club.json")).json();
  const modelBytes = await (await fetchBuildFile("model.onnx")).arrayBuffer();
  const model = await loadClassifier(ort, new Uint8Array(modelBytes));
  const positions = computePositions(club);
  let selectedId = null;

  async function updatePredictions() {
    const startTime = performance.now();
    const predictions = await model.predict(club);
    const elapsedMs = performance.now() - startTime;
    const lines = club.friends.map((pair) => {
      const [[x1, y1], [x2, y2]] = pair.map((id) => positions.get(id));
      return createSvgElement("line", { x1, y1, x2, y2 });
    });
    friends.replaceChildren(...lines);
    predictions.forEach(({ id, side, probability }, row) => {
      const member = members.children[row];
      const colour = COLOURS[model.classNames.indexOf(side)];
      const percent = 100 * probability;
      member.querySelector("circle").style.fill = `color-mix(in srgb, ${colour} ${percent}%, white)`;
      member.querySelector("title").textContent = `${id}: ${side}, ${percent.toFixed(1)}%`;
    });
    const edgeCount = club.friends.length;
    status.textContent = `${edgeCount} friendships, predicted in ${elapsedMs.toFixed(1)} ms`;
  }

  async function selectMember(id) {
    const previousId = selectedId;
    selectedId = previousId === null ? id : null;
    for (const member of members.children) {
      member.setAttribute("aria-pressed", member.dataset.id === selectedId);
    }
    if (previousId === null || previousId === id) return;
    const isSelectedEdge = (pair) => pair.includes(previousId) && pair.includes(id);
    club.friends = club.friends.some(isSelectedEdge)
      ? club.friends.filter((pair) => !isSelectedEdge(pair))
      : [...club.friends, [previousId, id]];
    await updatePredictions();
  }

  for (const [id, [x, y]] of positions) {
    const transform = `translate(${x} ${y})`;
    const attributes = { class: "member", role: "button", tabindex: 0, "data-id": id, transform };
    const member = createSvgElement("g", attributes);
    member.append(
      createSvgElement("title", {}),
      createSvgElement("circle", { r: 15 }),
      createSvgElement("text", {}, id),
    );
    member.addEventListener("click", () => selectMember(id));
    member.addEventListener("keydown", ({ key }) => key === "Enter" && selectMember(id));
    members.append(member);
  }
  model.classNames.forEach((side, classIndex) => {
    const item = legend.appendChild(document.createElement("li"));
    item.textContent = side;
    item.style.background = COLOURS[classIndex];
  });
  await updatePredictions();
}

initializePage().catch((error) => (status.textContent = `Could not start: ${error.message}`));
