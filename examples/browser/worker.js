// Loads models and writes with them, in slices between which it listens for the next order.

import init, { Generator, Model } from "./pkg/gpt.js";

/** @import { Sampling } from "./pkg/gpt.js" */
/** @typedef {{ kind: "write", prompt: string, tokens: number, sampling: Sampling }} Writing */
/** @typedef {Writing | { kind: "load", source: File | string } | { kind: "stop" }} Order */
/** @typedef {{ state: "empty" | "ready" | "writing", status?: string, text?: string, isNew?: boolean }} News */

const SLICE_MS = 16;
const started = init();
/** @type {{ generator: Generator, isList: boolean } | undefined} */
let loaded;
/** Work for an earlier order stops when this changes. */
let orders = 0;

/** @type {(news: News) => void} */
const tell = (news) => postMessage(news);

/** @param {File | string} source */
async function load(source) {
  const [file, name] = typeof source === "string" ? [await fetch(source), "Shakespeare"] : [source, source.name];
  const [bytes] = await Promise.all([file.arrayBuffer(), started]);
  const model = new Model(new Uint8Array(bytes));
  try {
    const generator = new Generator(model, { window: Math.min(model.context, 1024), skipUnknown: true });
    loaded?.generator.free();
    loaded = { generator, isList: model.isList };
    tell({ state: "ready", status: `${name}: ${model.parameters.toLocaleString("en")} parameters.`, isNew: true });
  } finally {
    model.free();
  }
}

/** @param {Writing} order */
async function write({ prompt, tokens, sampling }) {
  if (!loaded) return;
  const [{ generator, isList }, order, began] = [loaded, orders, performance.now()];
  generator.clear(0);
  generator.feed(0, (isList ? "\n" : "") + prompt.normalize());
  generator.setSampling(0, sampling);
  generator.speak(0, { maxTokens: tokens, isItem: isList });
  tell({ state: "writing", status: "Writing…", text: prompt, isNew: true });

  while (generator.status(0) === "speaking") {
    const deadline = performance.now() + SLICE_MS;
    while (generator.step(4) > 0 && performance.now() < deadline);
    tell({ state: "writing", text: generator.read(0) });
    await new Promise((resolve) => setTimeout(resolve));
    if (order !== orders) return;
  }
  tell({ state: "ready", status: `Done in ${Math.round(performance.now() - began)} ms, with the seed ${sampling.seed}.` });
}

/** @param {MessageEvent<Order>} event */
onmessage = async ({ data }) => {
  orders += 1;
  try {
    if (data.kind === "load") await load(data.source);
    else if (data.kind === "write") await write(data);
    else tell({ state: "ready", status: "Stopped." });
  } catch (error) {
    tell({ state: loaded ? "ready" : "empty", status: String(error) });
  }
};
