// Draws /cache. Everything from it goes into the page as text, never as markup.

/**
 * @typedef {{prompt_tokens: number, cached_tokens: number, missed_tokens: Record<string, number>}} Tokens
 * @typedef {Tokens & {name: string, guaranteed_bytes: number, limit_bytes: number, running_bytes: number,
 *   retained_bytes: number, pressure: number}} Tenant
 * @typedef {{cache: string, prefix: string, requests: number, median_seconds: number, p95_seconds: number}} FirstToken
 * @typedef {{model: string, time: number, not_ready: string | null, policy_error: string | null,
 *   adapters: {name: string, error?: string}[], pool_bytes: number, pinned_bytes: number, free_bytes: number,
 *   pressure: number, running_requests: number, waiting_requests: number, largest_request: Record<string, number>,
 *   tenants: Tenant[], history: (Tokens & {start: number})[], first_token: FirstToken[],
 *   curve: {bytes: number, reuse: number}[]}} Report
 * @typedef {(Node | string)[]} Children
 */

const REFRESH_MS = 2000;
const PERIOD_SECONDS = 10;
const COLUMNS = { least: 8, most: 60 };
const MARGIN = { left: 52, right: 30, top: 18, bottom: 22 };

/** @type {(name: string, children: Children, className?: string) => HTMLElement} */
function html(name, children, className = "") {
  const element = Object.assign(document.createElement(name), { className });
  element.append(...children);
  return element;
}

/** @type {(name: string, attributes: Record<string, string | number>, children?: Children) => SVGElement} */
function svg(name, attributes, children = []) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, String(value));
  element.append(...children);
  return element;
}

/** @type {(id: string, children: Children) => void} */
const fill = (id, children) => document.getElementById(id)?.replaceChildren(...children);
/** @type {(values: number[]) => number} */
const sum = (values) => values.reduce((total, value) => total + value, 0);
/** @type {(part: number, whole: number) => string} */
const percent = (part, whole) => (whole > 0 ? `${Math.round((100 * part) / whole)}%` : "–");
/** @type {(value: number) => string} */
const time = (value) => (value < 1 ? `${Math.round(value * 1000)} ms` : `${value.toFixed(2)} s`);
/** @type {(cells: Children, tag?: string) => HTMLElement} */
const row = (cells, tag = "td") => html("tr", cells.map((cell) => html(tag, [cell])));
const noTraffic = () => [html("p", ["No recent requests."], "empty")];

/**
 * Three digits, so 1,000 MiB and more are written in GiB.
 * @type {(value: number) => string}
 */
function size(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const rank = Math.max(0, units.findLastIndex((_, power) => value >= 0.976 * 1024 ** power));
  return `${Number((value / 1024 ** rank).toPrecision(3))} ${units[rank]}`;
}

/**
 * Draws each layer from the left edge, later ones on top.
 * @type {(whole: number, layers: [string, number][], mark?: number) => SVGElement}
 */
function bar(whole, layers, mark = 0) {
  const at = (/** @type {number} */ value) => `${(100 * value) / whole}%`;
  const shapes = layers.map(([tone, value]) => svg("rect", { class: tone, y: 2, height: 12, width: at(value) }));
  if (mark > 0) shapes.push(svg("line", { class: "guarantee", x1: at(mark), x2: at(mark), y1: -1, y2: 17 }));
  return svg("svg", { class: "bar", "aria-hidden": "true" }, shapes);
}

/**
 * A chart with its axes. `x` and `y` take shares of them, from 0 to 1.
 * @param {string} id
 * @param {number} height
 * @param {(share: number) => string} xLabel
 * @param {(share: number) => string} yLabel
 */
function chart(id, height, xLabel, yLabel) {
  const width = document.getElementById(id)?.clientWidth ?? 0;
  const x = (/** @type {number} */ share) => MARGIN.left + share * (width - MARGIN.left - MARGIN.right);
  const y = (/** @type {number} */ share) => height - MARGIN.bottom - share * (height - MARGIN.top - MARGIN.bottom);
  const axes = [0, 0.25, 0.5, 0.75, 1].flatMap((share) => [
    svg("line", { x1: x(0), x2: x(1), y1: y(share), y2: y(share) }),
    svg("text", { x: x(0) - 6, y: y(share) + 4, "text-anchor": "end" }, [yLabel(share)]),
    svg("text", { x: x(share), y: height - 4, "text-anchor": "middle" }, [xLabel(share)]),
  ]);
  return { x, y, canvas: svg("svg", { height, role: "img", "aria-label": id }, axes) };
}

/** @type {(report: Report) => Children} */
function summary(report) {
  const total = (/** @type {(tenant: Tenant) => number} */ field) => sum(report.tenants.map(field));
  const figures = {
    Pool: size(report.pool_bytes),
    Free: size(report.free_bytes),
    "Shared prefixes": size(report.pinned_bytes),
    "Cache pressure": report.pressure.toFixed(2),
    "Reuse since start": percent(total((tenant) => tenant.cached_tokens), total((tenant) => tenant.prompt_tokens)),
    "Running / waiting": `${report.running_requests} / ${report.waiting_requests}`,
  };
  return Object.entries(figures).map(([name, value]) => html("div", [html("dt", [name]), html("dd", [value])]));
}

/** @type {(report: Report) => Children} */
function tenants(report) {
  const held = (/** @type {Tenant} */ tenant) => tenant.running_bytes + tenant.retained_bytes;
  const largest = new Map(Object.entries(report.largest_request));
  return report.tenants
    .toSorted((a, b) => held(b) - held(a))
    .map((tenant) => {
      const misses = Object.entries(tenant.missed_tokens).filter(([reason]) => reason !== "none");
      /** @type {[string, number][]} */
      const layers = [["allowed", tenant.limit_bytes], ["retained", held(tenant)], ["running", tenant.running_bytes]];
      return row([
        Object.assign(html("bdi", [tenant.name]), { title: tenant.name }),
        bar(report.pool_bytes, layers, tenant.guaranteed_bytes),
        size(held(tenant)),
        size(tenant.guaranteed_bytes),
        size(tenant.limit_bytes),
        largest.get(tenant.name)?.toLocaleString() ?? "–",
        tenant.pressure.toFixed(2),
        percent(tenant.cached_tokens, tenant.prompt_tokens),
        misses.sort((a, b) => b[1] - a[1])[0]?.[0] ?? "–",
      ]);
    });
}

/** @type {(report: Report) => Children} */
function history(report) {
  const oldest = report.history[0];
  if (!oldest) return noTraffic();
  const periods = Math.max(COLUMNS.least, Math.floor((report.time - oldest.start) / PERIOD_SECONDS) + 1);
  const count = Math.min(COLUMNS.most, 4 * Math.ceil(periods / 4));
  const step = PERIOD_SECONDS * Math.ceil(periods / count);
  const start = (Math.floor(report.time / step) + 1 - count) * step;
  const columns = Array.from({ length: count }, () => /** @type {Map<string, number>} */ (new Map()));
  for (const period of report.history) {
    const column = columns[Math.max(0, Math.floor((period.start - start) / step))];
    for (const [kind, tokens] of Object.entries({ reused: period.cached_tokens, ...period.missed_tokens })) {
      column?.set(kind, (column.get(kind) ?? 0) + tokens);
    }
  }
  const kinds = [...new Set(columns.flatMap((column) => [...column.keys()]))];
  const tallest = Math.max(4, ...columns.map((column) => sum([...column.values()])));
  const unit = 4 * Math.ceil(10 ** Math.floor(Math.log10(tallest / 4)) / 2);
  const top = Math.ceil(tallest / unit) * unit;
  const compact = new Intl.NumberFormat(undefined, { notation: "compact" });
  const clock = (/** @type {number} */ share) =>
    new Date((start + share * count * step) * 1000).toLocaleTimeString(undefined, { hourCycle: "h23" });
  const { x, y, canvas } = chart("history", 190, clock, (share) => compact.format(share * top));
  canvas.append(svg("text", { x: x(0), y: 10 }, [`tokens in ${step} s`]));
  columns.forEach((column, index) => {
    let below = 0;
    for (const kind of kinds.filter((each) => column.get(each))) {
      const tokens = column.get(kind) ?? 0;
      below += tokens;
      const across = { x: x(index / count), width: 0.85 * (x(1 / count) - x(0)) };
      const upright = { y: y(below / top), height: y(0) - y(tokens / top) };
      const title = svg("title", {}, [`${kind}: ${tokens.toLocaleString()}`]);
      canvas.append(svg("rect", { class: `miss ${kind}`, ...across, ...upright }, [title]));
    }
  });
  return [html("p", kinds.flatMap((kind) => [html("span", [kind], `miss ${kind}`), " "]), "legend"), canvas];
}

/** @type {(report: Report) => Children} */
function firstToken(report) {
  if (report.first_token.length === 0) return noTraffic();
  const slowest = Math.max(...report.first_token.map((group) => group.median_seconds));
  const rows = report.first_token.map((group) =>
    row([
      `${group.prefix}, ${group.cache}`,
      bar(slowest, [[group.cache, group.median_seconds]]),
      time(group.median_seconds),
      time(group.p95_seconds),
      String(group.requests),
    ]),
  );
  return [html("table", [row(["Reused tokens", "", "Median", "p95", "Latest requests"], "th"), ...rows])];
}

/** @type {(report: Report) => Children} */
function curve(report) {
  if (report.curve.length === 0) return noTraffic();
  const widest = Math.max(report.pool_bytes, ...report.curve.map((point) => point.bytes));
  const { x, y, canvas } = chart("curve", 200, (share) => size(share * widest), (share) => percent(share, 1));
  const points = report.curve.map((point) => `${x(point.bytes / widest)},${y(point.reuse)}`);
  const now = x(report.pool_bytes / widest);
  canvas.append(
    svg("line", { class: "now", x1: now, x2: now, y1: y(0), y2: y(1) }),
    svg("text", { x: now, y: 12, "text-anchor": "middle" }, ["this pool"]),
    svg("polyline", { class: "reused", points: points.join(" ") }),
  );
  return [canvas];
}

/** @type {(report: Report) => string[]} */
function draw(report) {
  document.title = `${report.model} – kvlodge`;
  fill("model", [report.model]);
  fill("summary", summary(report));
  fill("tenants", tenants(report));
  fill("history", history(report));
  fill("first-token", firstToken(report));
  fill("curve", curve(report));
  return [
    ...(report.not_ready ? [`Not ready: ${report.not_ready}.`] : []),
    ...(report.policy_error ? [`The latest policy is not in force: ${report.policy_error}`] : []),
    ...report.adapters.filter(({ error }) => error).map(({ name, error }) => `Adapter ${name} is broken: ${error}`),
  ];
}

async function refresh() {
  const problems = await fetch("cache", { signal: AbortSignal.timeout(5 * REFRESH_MS) })
    .then((response) => response.json())
    .then(draw, () => ["The daemon does not answer. These figures are old."]);
  // Replacing an unchanged alert would make a screen reader repeat it.
  if (document.getElementById("problems")?.textContent !== problems.join("")) {
    fill("problems", problems.map((problem) => html("li", [problem])));
  }
  setTimeout(refresh, REFRESH_MS);
}

await refresh();
