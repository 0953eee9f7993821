const filters = document.getElementById("filters");
const SEVERITY = ["pass", "unsupported", "warn", "fail", "error"];
const isFinding = (each) => SEVERITY.indexOf(each.status) > 1;
const unique = (values) => [...new Set(values)];
const numeric = (value) => (value === "inf" ? Infinity : value);

const cells = data.cells.map(({ key: [op, backend, place, dtype], ...rest }, index) => ({
  op, backend, place, dtype, index, column: `${backend}\n${place} ${dtype}`, ...rest,
}));

function rowsOf(cell) {
  return cell.rows.map(([name, tensor, status, label, error, l2, noise, gain, detects, length, more]) => ({
    name, tensor, status, label, length, noise: numeric(noise),
    figures: [error, l2, noise, gain, detects].map(numeric), ...more,
  }));
}

function table(headers, rows) {
  const line = (tag, row) => make("tr", {}, row.map((each) =>
    make(tag, typeof each === "number" ? { class: "number" } : {},
      typeof each === "number" || each === null ? brief(each) : each)));
  return make("table", {}, line("th", headers), rows.map((row) => line("td", row)));
}

function drawMap() {
  const { op, backend, dtype, show } = Object.fromEntries(new FormData(filters));
  const chosen = cells.filter((cell) => cell.op.toLowerCase().includes(op.trim().toLowerCase())
    && (!backend || cell.backend === backend) && (!dtype || cell.dtype === dtype));
  const wanted = { all: () => true, findings: isFinding, red: (cell) => cell.red }[show];
  const columns = unique(chosen.map((cell) => cell.column)).sort();
  const at = new Map(chosen.map((cell) => [`${cell.op}\n${cell.column}`, cell]));
  const link = (cell) => cell && make("a",
    { href: `#${cell.index}`, class: `${cell.status}${cell.red ? " red" : ""}` },
    cell.text.replace("unsupported", "none"));
  const rows = unique(chosen.filter(wanted).map((cell) => cell.op)).sort().map((name) =>
    make("tr", {}, make("th", { scope: "row" }, name),
      columns.map((column) => make("td", {}, link(at.get(`${name}\n${column}`))))));
  const head = make("tr", {}, ["op", ...columns].map((text) => make("th", { scope: "col" }, text)));
  document.getElementById("map").replaceChildren(rows.length
    ? make("table", {}, make("thead", {}, head), make("tbody", {}, rows))
    : make("p", {}, "No op matches."));
  markCurrent();
}

function markCurrent() {
  for (const link of document.querySelectorAll("#map a")) {
    link.toggleAttribute("aria-current", link.hash === location.hash);
  }
}

// Points are {x, y, status, title}. y goes on a log scale, with a top line of its own for inf.
function plot(caption, points, ticks) {
  const [left, right, top, bottom] = [40, 385, 10, 150];
  const xs = points.map((point) => point.x);
  const [least, most] = [Math.min(...xs), Math.max(...xs)];
  const highest = Math.max(1, ...points.map((point) => point.y).filter(Number.isFinite));
  const decades = Math.ceil(Math.log10(highest)) + 2;
  const across = (x) => left + 8 + ((right - left - 16) * (x - least)) / (most - least || 1);
  const up = (y) => (Number.isFinite(y)
    ? bottom - ((bottom - top - 16) * Math.max(Math.log10(y) + 2, 0)) / decades : top);
  const step = Math.ceil(decades / 5);
  const levels = Array.from({ length: Math.floor(decades / step) + 1 }, (_, i) => 10 ** (i * step - 2));
  return make("figure", {}, make("figcaption", {}, caption),
    make("svg", { viewBox: "0 0 400 172", role: "img", "aria-label": caption },
      [...levels, Infinity].map((level, i) => [
        make("line", { x1: left, x2: right, y1: up(level), y2: up(level) }),
        make("text", { x: left - 4, y: up(level) + 3, "text-anchor": "end" },
          (i ? "" : "≤") + brief(level))]),
      ticks.map(([x, text]) => make("text", { x: across(x), y: 166, "text-anchor": "middle" }, text)),
      points.map(({ x, y, status, title }) => make("circle",
        { cx: across(x), cy: up(y), r: 3, class: status }, make("title", {}, title)))));
}

// Inputs are spaced by rank, which is logarithmic on both sides of zero.
function plotByInput(row) {
  const points = row.profile.map(([input, ulps], x) => ({
    x, y: numeric(ulps), title: `x = ${input}: ${ulps} ULPs`,
    status: numeric(ulps) <= 0.51 ? "pass" : row.status,
  }));
  const every = Math.ceil(points.length / 7);
  const ticks = row.profile.map(([input], x) => [x, brief(input)]).filter(([x]) => x % every === 0);
  return plot(`Max ULPs against input: ${row.name}, ${row.tensor}`, points, ticks);
}

function plotByLength(tensor, rows) {
  const usable = rows.filter((row) => row.tensor === tensor && row.length && row.noise !== null);
  if (unique(usable.map((row) => row.length)).length < 3) return null;
  const points = usable.map((row) => ({
    x: Math.log10(row.length), y: row.noise, status: row.status,
    title: `${row.name}: noise ${brief(row.noise)} at length ${row.length}`,
  }));
  const xs = points.map((point) => point.x);
  const ticks = [0, 1, 2, 3, 4, 5, 6, 7, 8]
    .filter((x) => x >= Math.min(...xs) && x <= Math.max(...xs)).map((x) => [x, brief(10 ** x)]);
  return plot(`Noise against length: ${tensor}`, points, ticks);
}

const tag = (row) => make("span", { class: `tag ${row.status}` }, row.label);

function finding(row, position) {
  return make("details", position ? {} : { open: "" },
    make("summary", {}, tag(row), ` ${row.name}, ${row.tensor}`),
    [row.change && `Changed: ${row.change}.`, row.known, row.detail].filter(Boolean)
      .map((text) => make("p", {}, text)),
    row.elements && table(["index", "got", "expected"],
      row.elements.map(([index, got, expected]) => [`[${index.join(", ")}]`, got, expected])),
    make("pre", { class: "command" }, row.command));
}

function detailOf(cell) {
  const rows = rowsOf(cell);
  const ifQuantized = (each) => (rows.some((row) => row.quantization) ? [each] : []);
  const findings = rows.filter((row) => row.detail).sort((a, b) =>
    SEVERITY.indexOf(b.status) - SEVERITY.indexOf(a.status) || b.noise - a.noise || 0);
  return [
    make("h2", {}, `${cell.op}, ${cell.dtype}, ${cell.backend} on ${cell.place}`),
    rows.filter((row) => row.profile).map(plotByInput),
    unique(rows.map((row) => row.tensor)).map((tensor) => plotByLength(tensor, rows)),
    findings.length && [make("h3", {}, "Findings"), ...findings.map(finding)],
    make("h3", {}, "Every case"),
    table(["case", "tensor", "max error", "rel L2", "noise", "gain", "detects",
      ...ifQuantized("quant error"), "verdict"],
    rows.map((row) => [row.name + (row.all ? " [all]" : ""), row.tensor, ...row.figures,
      ...ifQuantized(row.quantization ?? null), tag(row)])),
    make("p", {}, "Noise is the L2 error over that of one rounding, gain is the systematic relative "
      + "error, and a row detects any uniform relative error from that size up. [all] is exhaustive.",
    ifQuantized(" Quant error is the rel L2 that quantising the inputs costs. It is not judged.")),
  ];
}

function overview() {
  return [
    make("p", {}, "Choose a cell for its plots, worst elements and commands. A cell shows its worst "
      + "verdict and how many results have it. A bold one is red, and “none” has no kernel."),
    Object.entries(data.lists).filter(([, lines]) => lines.length).map(([title, lines]) =>
      make("details", {}, make("summary", {}, `${title} (${lines.length})`),
        make("ul", {}, lines.map((line) => make("li", {}, line))))),
    make("details", {}, make("summary", {}, "Environment"),
      make("pre", {}, JSON.stringify(data.environment, null, 1))),
  ];
}

function drawDetail() {
  const cell = cells[location.hash.slice(1)];
  const back = cell && make("a", { href: "#" }, "Overview");
  const panel = document.getElementById("detail");
  panel.replaceChildren(make("div", {}, back, cell ? detailOf(cell) : overview()));
  panel.scrollTop = 0;
  markCurrent();
}

document.getElementById("state").className = data.green ? "pass" : "fail";
document.getElementById("state").textContent = data.green ? "green" : "red";
document.getElementById("summary").append(
  ...data.summary.filter(Boolean).map((line) => make("div", {}, line)));
for (const name of ["backend", "dtype"]) {
  filters.elements[name].append(make("option", { value: "" }, "all"),
    ...unique(cells.map((cell) => cell[name])).map((value) => make("option", { value }, value)));
}
filters.addEventListener("input", drawMap);
filters.addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", drawDetail);
drawMap();
drawDetail();
