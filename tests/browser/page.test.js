// Drives the admin page of a real daemon. SCREENSHOT=FILE adds a minute of traffic, and saves the page for the docs.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { fileURLToPath } from "node:url";

import { chromium } from "playwright-core";

const PROGRAM = process.env.KVLODGE ?? fileURLToPath(new URL("../../target/release/kvlodge", import.meta.url));
const MARKUP = `<img src=x onerror="document.title='run'"></td><script>alert(1)</script>&amp;`;
const ODD_NAME = process.env.SCREENSHOT ? "agents" : MARKUP;
const FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];

function manifests(ttl) {
  const resource = (kind, name, spec) => ({ apiVersion: "kvlodge.dev/v1alpha1", kind, metadata: { name }, spec });
  const model = resource("InferenceModel", "smol", {
    source: { huggingFace: { repo: "HuggingFaceTB/SmolLM2-135M-Instruct" } },
    kvCache: { memory: "24Mi" },
    cachePolicyRef: { name: "teams" },
  });
  const policy = resource("CachePolicy", "teams", {
    trustedHeader: { allowUnauthenticated: true },
    tenants: [
      { name: "support", memory: { guaranteed: "40%" } },
      { name: "search", memory: { guaranteed: "10%", limit: "25%" } },
      { name: ODD_NAME, memory: { limit: "50%" }, ttl },
    ],
    unlistedTenants: { memory: { limit: "15%" } },
    sharedPrefixes: [{ name: "house-rules", text: "Answer briefly, and say so when you do not know." }],
  });
  return JSON.stringify({ apiVersion: "v1", kind: "List", items: [model, policy] });
}

function serve(context, file) {
  const ports = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"];
  const daemon = spawn(PROGRAM, ["serve", "-f", file, ...ports], { stdio: ["ignore", "inherit", "pipe"] });
  context.after(() => daemon.kill("SIGKILL"));
  return new Promise((resolve, reject) => {
    let addresses;
    daemon.on("error", reject);
    createInterface(daemon.stderr).on("line", (line) => {
      if (!line.startsWith("{")) return reject(new Error(line));
      const entry = JSON.parse(line);
      if (entry.message === "listening") addresses = entry;
      if (entry.message === "serving") resolve({ daemon, ...addresses });
    });
  });
}

const tokens = (seed, length) => Array.from({ length }, (_, at) => 1000 + ((seed + at * (2 * seed + 1009)) % 30011));

test("the page shows a daemon's cache, and tenants' names as text", { timeout: 300_000 }, async (context) => {
  const folder = mkdtempSync(join(tmpdir(), "kvlodge-page-"));
  context.after(() => rmSync(folder, { recursive: true }));
  const file = join(folder, "manifests.json");
  writeFileSync(file, manifests("10m"));
  const { daemon, listen, admin } = await serve(context, file);
  const ask = async (tenant, ...parts) => {
    const body = JSON.stringify({ prompt: parts.flat(), max_tokens: 1 });
    const response = await fetch(`http://${listen}/v1/completions`, { method: "POST", headers: { "x-tenant-id": tenant }, body });
    assert.equal(response.status, 200, await response.text());
  };

  const executablePath = process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  const browser = await chromium.launch({ executablePath, args: FLAGS });
  context.after(() => browser.close());
  const page = await browser.newPage({ viewport: { width: 1200, height: 800 }, locale: "en-GB" });
  const [faults, hosts] = [[], new Set()];
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => message.type() === "error" && faults.push(message.text()));
  page.on("request", (request) => hosts.add(new URL(request.url()).host));
  await page.goto(`http://${admin}/`);
  await page.locator("#history", { hasText: "No recent requests" }).waitFor();

  await ask(ODD_NAME, tokens(1, 40));
  await ask(ODD_NAME, tokens(1, 40));
  await ask("a guest", tokens(2, 20));
  const row = (name) => page.locator("#tenants tr", { has: page.getByText(name, { exact: true }) });
  await row("_unlisted").filter({ hasText: "new" }).waitFor();
  const cells = await row(ODD_NAME).locator("td").allTextContents();
  assert.deepEqual(cells.toSpliced(6, 1), [ODD_NAME, "", "1.05 MiB", "0 B", "12 MiB", "544", "49%", "new"]);
  assert.equal(await page.locator("img, body script").count(), 0);
  assert.equal(await page.title(), "smol – kvlodge");

  const width = async (tone) => (await row(ODD_NAME).locator(`rect.${tone}`).boundingBox()).width;
  assert.ok(Math.abs((await width("retained")) / (await width("allowed")) - 3 / 34) < 0.01);
  assert.deepEqual(await page.locator("#history rect.reused title").allTextContents(), ["reused: 39"]);
  assert.deepEqual(await page.locator("#first-token td:first-child").allTextContents(), ["0, cold", "1-255, warm"]);
  assert.ok((await page.locator("#curve polyline").boundingBox()).height > 0);

  if (process.env.SCREENSHOT) {
    for (let round = 0, end = Date.now() + 60_000; Date.now() < end; round++) {
      await ask("support", tokens(3, 300), tokens(100 + round, 16));
      await ask("search", tokens(4 + (round % 3), 120));
      await ask(ODD_NAME, tokens(500 + round, 4), tokens(7, 100));
    }
    await page.reload();
    await row("support").waitFor();
    await page.screenshot({ path: process.env.SCREENSHOT, fullPage: true });
  }

  await page.setViewportSize({ width: 380, height: 700 });
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
  writeFileSync(file, manifests("soon"));
  await page.getByRole("alert").filter({ hasText: "spec.tenants[2].ttl" }).waitFor();
  assert.deepEqual([faults, [...hosts]], [[], [admin]]);

  daemon.kill();
  await page.getByRole("alert").filter({ hasText: "does not answer" }).waitFor();
});
