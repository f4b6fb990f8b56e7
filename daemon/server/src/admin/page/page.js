// Keeps the page up to date with /cache, and says so when it cannot.

import { curve, firstToken, history } from "./charts.js";
import { byId, fill, html, meaning } from "./elements.js";
import { percent, size, sum } from "./format.js";
import { fetchReport } from "./report.js";
import { drawTenants } from "./tenants.js";

/**
 * @import {Children} from "./elements.js"
 * @import {Report} from "./report.js"
 */

const REFRESH_MS = 2000;
const MOST_NAMES = 5;

/** @type {{report: Report, received: Date} | undefined} */
let latest;

/** @type {(report: Report) => Children} */
function summary(report) {
  const cached = sum(report.tenants.map((tenant) => tenant.cached_tokens));
  const prompts = sum(report.tenants.map((tenant) => tenant.prompt_tokens));
  const figures = {
    Pool: size(report.pool_bytes),
    Free: size(report.free_bytes),
    "Shared prefixes": size(report.pinned_bytes),
    "Cache pressure": report.pressure.toFixed(2),
    "Reuse since start": percent(cached, prompts),
    "Running / waiting": `${report.running_requests} / ${report.waiting_requests}`,
  };
  return Object.entries(figures).map(([name, value]) =>
    html("div", [html("dt", [name]), html("dd", [value])], { title: meaning(name) }),
  );
}

/** @type {(names: string[]) => string} */
function firstFew(names) {
  const few = names.slice(0, MOST_NAMES).join(", ");
  return names.length > MOST_NAMES ? `${few} and ${names.length - MOST_NAMES} more` : few;
}

/** @type {(report: Report) => string[]} */
function problems(report) {
  const found = [];
  if (report.not_ready) found.push(`Not ready: ${report.not_ready}.`);
  if (report.policy_error) found.push(`The latest policy is not in force: ${report.policy_error}`);
  if (report.needs_restart.length > 0) {
    found.push(`An edit is not in force until the daemon restarts: ${report.needs_restart.join(", ")}.`);
  }
  const lockedOut = report.tenants.filter((tenant) => tenant.locked_out).map((tenant) => tenant.name);
  if (lockedOut.length > 0) {
    found.push(`Locked out, since the tenant's key or salt is missing, unusable or shared: ${firstFew(lockedOut)}.`);
  }
  if (report.gateway_locked_out) found.push("The gateway is locked out, since it has no usable key.");
  for (const { name, error } of report.adapters) {
    if (error) found.push(`Adapter ${name} is broken: ${error}`);
  }
  return found;
}

/**
 * Replacing an unchanged alert would make a screen reader repeat it.
 * @type {(id: string, messages: string[]) => void}
 */
function announce(id, messages) {
  if (byId(id).textContent !== messages.join("")) fill(id, messages.map((message) => html("p", [message])));
}

/** @type {(report: Report) => void} */
function draw(report) {
  document.title = `${report.model} – kvlodge`;
  fill("model", [report.model]);
  announce("problems", problems(report));
  fill("summary", summary(report));
  drawTenants(report);
  fill("history", history(report));
  fill("first-token", firstToken(report));
  fill("curve", curve(report));
}

/** @type {(cause: string) => string} */
function staleness(cause) {
  if (!latest) return `There are no figures yet: ${cause}.`;
  return `These figures are from ${latest.received.toLocaleString(undefined, { hourCycle: "h23" })}: ${cause}.`;
}

async function refresh() {
  try {
    const report = await fetchReport();
    draw(report);
    latest = { report, received: new Date() };
    announce("stale", []);
  } catch (error) {
    announce("stale", [staleness(error instanceof Error ? error.message : String(error))]);
  }
  setTimeout(refresh, REFRESH_MS);
}

addEventListener("resize", () => {
  if (latest) draw(latest.report);
});
await refresh();
