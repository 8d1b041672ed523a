// The form. All the work is in worker.js, so the page never waits.

/** @import { News, Order } from "./worker.js" */

/** @type {(id: string) => HTMLInputElement} */
const element = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
/** @type {(order: Order) => void} */
const send = (order) => worker.postMessage(order);

/** @param {MessageEvent<News>} event */
worker.onmessage = ({ data }) => {
  if (data.isNew) element("text").replaceChildren();
  if (data.text) element("text").append(data.text);
  if (data.status) element("status").textContent = data.status;
  element("write").disabled = data.state !== "ready";
  element("stop").disabled = data.state !== "writing";
};
worker.onerror = () => (element("status").textContent = "The module did not load. It needs WebAssembly with SIMD.");

element("form").onsubmit = (event) => {
  event.preventDefault();
  const [tokens, temperature, seed] = ["tokens", "temperature", "seed"].map((id) => element(id).valueAsNumber);
  const sampling = { temperature, seed: Number.isNaN(seed) ? Math.floor(Math.random() * 2 ** 32) : seed };
  send({ kind: "write", prompt: element("prompt").value, tokens, sampling });
};
element("stop").onclick = () => send({ kind: "stop" });

/** @param {FileList | null | undefined} files */
function load(files) {
  if (files?.length) send({ kind: "load", source: files[0] });
}
element("file").onchange = () => load(element("file").files);
for (const kind of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
  addEventListener(kind, (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", kind === "dragover");
    if (kind === "drop") load(event.dataTransfer.files);
  });
}

send({ kind: "load", source: new URL("../shakespeare.safetensors", import.meta.url).href });
