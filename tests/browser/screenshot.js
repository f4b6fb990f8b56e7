// Saves the page for the docs, after a minute of traffic: node tests/browser/screenshot.js docs/admin-page.png

import { test } from "node:test";

import { launch, open } from "./browser.js";
import { serve, tokens } from "./daemon.js";

const policy = {
  tenants: [
    { name: "support", memory: { guaranteed: "40%" } },
    { name: "search", memory: { guaranteed: "10%", limit: "25%" } },
    { name: "agents", memory: { limit: "50%" } },
  ],
  unlistedTenants: { memory: { limit: "15%" } },
  sharedPrefixes: [{ name: "house-rules", text: "Answer briefly, and say so when you do not know." }],
};

test("a screenshot", async (context) => {
  const daemon = await serve(context, { policy });
  const end = Date.now() + 60_000;
  for (let round = 0; Date.now() < end; round++) {
    await daemon.ask("support", [...tokens(3, 300), ...tokens(100 + round, 16)]);
    await daemon.ask("search", tokens(4 + (round % 3), 120));
    await daemon.chat("agents", `This is step ${round}. ${"Read the task, and then use your tools. ".repeat(10)}`, "Go on.");
    await daemon.ask(`guest ${round % 2}`, tokens(8, 30));
  }
  const browser = await launch();
  context.after(() => browser.close());
  const { page } = await open(context, browser, daemon);
  const { y: height } = await page.locator("#glossary").boundingBox();
  await page.screenshot({ path: process.argv[2], fullPage: true, clip: { x: 0, y: 0, width: 1200, height } });
});
