// Decode speed under Node, on lines of 128 tokens from an empty cache, as `gpt-run bench --speakers 1` times it.

import { readFileSync } from "node:fs";
import { Generator, Model, initSync } from "./pkg/gpt.js";

const TOKENS = 128;
initSync({ module: readFileSync(new URL("pkg/gpt_bg.wasm", import.meta.url)) });
const generator = new Generator(new Model(readFileSync(process.argv[2])), {});

/** @param {number} milliseconds */
function tokensPerSecond(milliseconds) {
  let [began, laps] = [performance.now(), 0];
  for (; performance.now() < began + milliseconds; laps++) {
    generator.clear(0);
    generator.speak(0, { minTokens: TOKENS, maxTokens: TOKENS });
    generator.step(Infinity);
  }
  return (1000 * laps * TOKENS) / (performance.now() - began);
}

// The engine compiles its best code only for what has run a while.
tokensPerSecond(500);
console.log(`decode ${Math.round(tokensPerSecond(1000))} tokens/s`);
