// Chromium, and ways to read the admin page in it.

import { execFileSync } from "node:child_process";

import { chromium } from "playwright-core";

const FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];

export function launch() {
  const executablePath = process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"]).toString().trim();
  return chromium.launch({ executablePath, args: FLAGS });
}

/** Returns once the page has drawn a report. `faults` and `hosts` gather its errors and whom it asks. */
export async function open(context, browser, daemon) {
  const page = await browser.newPage({ viewport: { width: 1200, height: 800 }, locale: "en-GB", timezoneId: "UTC" });
  context.after(() => page.close());
  const faults = [];
  const hosts = new Set();
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => {
    if (message.type() === "error") faults.push(message.text());
  });
  page.on("request", (request) => hosts.add(new URL(request.url()).host));
  await page.goto(`http://${daemon.admin}/`);
  await page.locator("#tenants tr").first().waitFor();

  const row = (name) => page.locator("#tenants tr", { has: page.getByText(name, { exact: true }) });
  const cells = (name) => row(name).locator("td").allTextContents();
  const alert = (hasText) => page.getByRole("alert").filter({ hasText });
  return { page, faults, hosts, row, cells, alert };
}
