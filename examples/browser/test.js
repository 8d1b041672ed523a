// The bindings under Node, and the page in headless Chromium. SCREENSHOT names a file for a picture of it.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { extname } from "node:path";
import test from "node:test";
import { chromium } from "playwright-core";
import { Generator, Model, initSync } from "./pkg/gpt.js";

const read = (path) => readFileSync(new URL(path, import.meta.url));
const module = read("pkg/gpt_bg.wasm");
initSync({ module });
const model = new Model(read("../shakespeare.safetensors"));

function finish(generator, speaker) {
  let text = "";
  do text += generator.read(speaker);
  while (generator.step(7) > 0);
  return text;
}

test("the module is under 150 KB gzipped", (t) => {
  const { length } = execSync("gzip", { input: module });
  t.diagnostic(`${length} bytes`);
  assert.ok(length < 150_000);
});

test("the logits have the hash that every platform gives", () => {
  const generator = new Generator(model, { window: 64, halfCache: true });
  generator.block("the");
  generator.feed(0, "ROMEO:");
  generator.setSampling(0, { seed: 7n });
  generator.speak(0, { maxTokens: 200 });
  let hash = 0x811c9dc5;
  generator.stepWith(Infinity, (_, logits) => {
    for (const word of new Uint32Array(logits.buffer)) hash = Math.imul(hash ^ word, 0x01000193) >>> 0;
  });
  assert.equal(hash.toString(16).padStart(8, "0"), read("../exact-hash.txt").toString().trim());
});

test("speakers fork, keep the rules, are saved and score", () => {
  const generator = new Generator(model, { speakers: 3, window: 64 });
  generator.stopAt("\n");
  generator.allow("abcdefghijklmnopqrstuvwxyz ");
  generator.feed(0, "ROMEO:\n");
  generator.fork(0, 1);
  generator.speak(1, { minTokens: 20, maxTokens: 300 });
  generator.step(15);
  generator.restore(2, generator.save(1));
  const line = finish(generator, 1);
  assert.match(line, /^[a-z ]{20,}$/);
  assert.deepEqual([finish(generator, 2), generator.status(1)], [line, "stop"]);

  const scores = ["Good morrow, sir.", "Gxxd mrroow, isr."].map((text) => {
    generator.startScore(0, text);
    generator.step(Infinity);
    return generator.score(0).logProbability;
  });
  assert.ok(scores[0] > scores[1] + 10);

  generator.clearRules();
  generator.speak(0, { maxTokens: 3 });
  generator.stepWith(Infinity, (_, logits) => (logits[2] = 1000));
  assert.equal(generator.read(0), new TextDecoder().decode(model.token(2)).repeat(3));
});

test("bad input throws its cause, and the generator goes on", () => {
  const generator = new Generator(model, {});
  assert.throws(() => new Model(new Uint8Array(99)), /not a safetensors file/);
  assert.throws(() => new Generator(model, { speakers: -1 }), /speakers must be/);
  assert.throws(() => generator.feed(0, "海"), /does not know/);
  assert.throws(() => generator.feed(1, "a"), /no speaker 1/);
  assert.throws(() => generator.setSampling(0, { topP: "high" }), /top-p/);
  assert.throws(() => generator.restore(0, new Uint8Array([1, 2])), /damaged/);
  generator.speak(0, { maxTokens: 5 });
  assert.throws(() => generator.stepWith(1, () => assert.fail("from the hook")), /from the hook/);
  assert.equal(finish(generator, 0).length, 5);
});

test("the page streams without blocking, stops, and takes a dropped file", async (t) => {
  const types = { ".html": "text/html", ".js": "text/javascript", ".wasm": "application/wasm" };
  const server = createServer(({ url }, response) => {
    response.setHeader("content-type", types[extname(url)] ?? "application/octet-stream");
    response.end(read(`..${url}`));
  }).listen(0, "127.0.0.1");
  const executablePath = execSync("command -v chromium").toString().trim();
  const browser = await chromium.launch({ executablePath, args: ["--disable-quic", "--disable-gpu"] });
  t.after(() => browser.close().then(() => server.close()));
  const page = await browser.newPage({ viewport: { width: 900, height: 900 } });
  await page.goto(`http://127.0.0.1:${server.address().port}/browser/index.html`);
  const status = (text) => page.locator("#status", { hasText: text }).waitFor();
  const write = async (settings) => {
    for (const [id, value] of Object.entries(settings)) await page.fill(`#${id}`, value);
    await page.click("#write");
  };

  await write({ tokens: "100000000" });
  await page.waitForFunction(() => document.getElementById("text").textContent.length > 1000);
  await page.click("#stop");
  await status("Stopped");
  await write({ tokens: "400", seed: "3" });
  await status("Done");
  assert.equal((await page.textContent("#text")).length, "ROMEO:".length + 400);
  if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT });

  const drop = async (name, bytes) => {
    const dataTransfer = await page.evaluateHandle(([name, bytes]) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File([new Uint8Array(bytes)], name));
      return transfer;
    }, [name, [...bytes]]);
    await page.dispatchEvent("body", "drop", { dataTransfer });
  };
  await drop("notes.txt", Buffer.from("not a model"));
  await status("not a safetensors file");
  await drop("<b>fox</b>", read("../../tests/fixtures/v2.safetensors"));
  await status("<b>fox</b>");
  await write({ prompt: "the quick", tokens: "12", temperature: "0" });
  await status("Done");
  assert.match(await page.textContent("#text"), /^the quick brown fox/);
});
