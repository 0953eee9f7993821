const filters = document.getElementById("filters");
const SEVERITY = ["pass", "unsupported", "warn", "fail", "error"];
const isFinding = (each) => SEVERITY.indexOf(each.status) > 1;
const unique = (values) => [...new Set(values)];
const numeric = (value) => (value === "inf" ? Infinity : value);

const cells = data.cells.map(({ key: [op, backend, place, dtype], ...rest }, index) => ({
  op, backend, place, dtype, index, column: `${backend}\n${place} ${dtype}`, ...rest,
}));

const bySeverity = (a, b) => SEVERITY.indexOf(b.status) - SEVERITY.indexOf(a.status);
const byRank = (a, b) => (a.rank ?? Infinity) - (b.rank ?? Infinity) || 0;
const worstFirst = cells.toSorted((a, b) => byRank(a, b) || bySeverity(a, b) || a.op.localeCompare(b.op));
// The page opens on the worst finding.
const current = () => (location.hash ? cells[location.hash.slice(1)] : !data.overview && worstFirst[0]);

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
  const chosen = worstFirst.filter((cell) => cell.op.toLowerCase().includes(op.trim().toLowerCase())
    && (!backend || cell.backend === backend) && (!dtype || cell.dtype === dtype));
  const wanted = { all: () => true, findings: isFinding, red: (cell) => cell.red }[show];
  const columns = unique(chosen.map((cell) => cell.column)).sort();
  const at = new Map(chosen.map((cell) => [`${cell.op}\n${cell.column}`, cell]));
  const link = (cell) => cell && make("a",
    { href: `#${cell.index}`, class: `${cell.status}${cell.red ? " red" : ""}` },
    cell.text.replace("unsupported", "none"));
  const rows = unique(chosen.filter(wanted).map((cell) => cell.op)).map((name) =>
    make("tr", {}, make("th", { scope: "row" }, name.split(/(?<=::|\/)/).map((part) => [part, make("wbr", {})])),
      columns.map((column) => make("td", {}, link(at.get(`${name}\n${column}`))))));
  const head = make("tr", {}, ["worst first", ...columns].map((text) => make("th", { scope: "col" }, text)));
  document.getElementById("map").replaceChildren(rows.length
    ? make("table", {}, make("thead", {}, head), make("tbody", {}, rows))
    : make("p", {}, "Nothing matches."));
  markCurrent();
}

function markCurrent() {
  for (const link of document.querySelectorAll("#map a")) {
    link.toggleAttribute("aria-current", link.hash === `#${current()?.index}`);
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
const list = (lines) => make("ul", {}, lines.map((line) => make("li", {}, line)));
const titled = (title, ...content) => make("div", {}, make("h3", {}, title), content);

// By a picture's digit: up to 4 is within the budget, each step doubles, and 15 is NaN or inf.
const SHADES = ["#f6f8fa", "#eef3f6", "#e2ebf0", "#d0dfe8", "#b9d0de", "#ffe9a3", "#ffd166", "#fdae45",
  "#f9863a", "#ef5f33", "#dc3b2e", "#bf2230", "#9c1433", "#780c31", "#55062a", "#8a2be2"];

function picture({ picture: { shape, rows }, tensor, elements }) {
  const last = Math.max(shape.findLastIndex((length) => length > 1), 0);
  const product = (lengths) => lengths.reduce((a, b) => a * b, 1);
  const [height, width] = [product(shape.slice(0, last)), product(shape.slice(last))];
  const [left, top, wide] = [44, 4, 352];
  const [dx, dy] = [wide / rows[0].length, Math.min(28, 132 / rows.length)];
  const bottom = top + dy * rows.length;
  const box = (row, column, more) =>
    make("rect", { x: left + column * dx, y: top + row * dy, width: dx, height: dy, ...more });
  const text = (x, y, anchor, words) => make("text", { x, y, "text-anchor": anchor }, String(words));
  const worst = elements?.[0][0];
  const flat = worst?.slice(0, last).reduce((sum, at, axis) => sum * shape[axis] + at, 0);
  const key = [[2, "within budget"], [5, "2×"], [8, "16×"], [11, "128×"], [14, "more"], [15, "NaN, inf"]];
  const down = last > 1 ? `dims 0 to ${last - 1}` : "dim 0";
  const caption = `${tensor} [${shape.join(", ")}]` + (height > 1 ? `, with ${down} down the page` : "");
  return make("figure", { class: "picture" },
    make("svg", { viewBox: `0 0 400 ${bottom + 16}`, role: "img", "aria-label": `The error in ${caption}` },
      rows.map((row, y) => [...row].map((digit, x) =>
        box(y, x, { fill: SHADES[parseInt(digit, 16)], "data-level": parseInt(digit, 16) }))),
      worst && box(Math.floor((flat * rows.length) / height),
        Math.floor(((worst[last] ?? 0) * rows[0].length) / width), { class: "worst" }),
      height > 1 && [text(left - 4, top + 8, "end", 0), text(left - 4, bottom, "end", height - 1)],
      width > 1 && [text(left, bottom + 12, "start", 0), text(left + wide / 2, bottom + 12, "middle", `dim ${last}`),
        text(left + wide, bottom + 12, "end", width - 1)]),
    make("figcaption", {}, `${caption}. A cell shows its worst element, and the worst of all has a frame.`,
      make("div", {}, key.map(([level, words]) =>
        make("span", { class: "key" }, make("i", { style: `background: ${SHADES[level]}` }), words)))));
}

function account(row) {
  const said = (row.said ?? []).filter(([, words]) => words);
  return [
    row.change && make("p", { class: "changed" }, `Changed: ${row.change}.`),
    row.known && make("p", { class: "known" }, row.known),
    said.map(([reason, words]) => make("p", {}, reason && make("code", {}, `${reason}: `), words)),
    make("div", { class: "columns" },
      row.picture && titled("Where the error lies", picture(row)),
      (row.inputs || row.elements) && make("div", {},
        row.inputs && titled("The input that shows it", list(row.inputs)),
        row.elements && titled("The worst elements", table(["index", "got", "expected"],
          row.elements.map(([index, got, expected]) => [`[${index.join(", ")}]`, got, expected]))))),
    row.command && titled("To repeat it", make("pre", { class: "command" }, row.command)),
  ];
}

// Its body is drawn when it is first opened, since a cell may have hundreds of findings.
function finding(row, position) {
  const node = make("details", position ? {} : { open: "", class: "first" },
    make("summary", {}, tag(row), ` ${row.tensor} in ${row.name}`));
  const draw = () => node.append(make("div", {}, account(row)));
  if (position) node.addEventListener("click", draw, { once: true });
  else draw();
  return node;
}

function coverage(cell, rows) {
  const cases = new Map();
  for (const row of rows.toSorted(bySeverity)) if (!cases.has(row.name)) cases.set(row.name, row);
  const counts = unique([...cases.values()].map((row) => row.label)).map((label) =>
    `${[...cases.values()].filter((row) => row.label === label).length} ${label}`);
  const dot = (row) => make("i", { class: `dot ${row.status}`, title: `${row.name}: ${row.label}` });
  return make("div", { id: "coverage" }, make("h3", {}, "What was covered"),
    make("p", {}, `${cases.size} input${cases.size === 1 ? "" : "s"}: ${counts.join(", ")}.`),
    make("div", {}, [...cases.values()].map(dot)), list(cell.notes));
}

function detailOf(cell) {
  const rows = rowsOf(cell);
  const ifQuantized = (each) => (rows.some((row) => row.quantization) ? [each] : []);
  const [first, ...rest] = rows.filter((row) => row.said || row.change)
    .sort((a, b) => byRank(a, b) || bySeverity(a, b) || b.noise - a.noise || 0).map(finding);
  return [
    make("h2", {}, cell.op),
    make("p", { class: "faint" }, [cell.dtype, `${cell.backend} on ${cell.place}`, cell.source]
      .filter(Boolean).join(" · ")),
    first,
    coverage(cell, rows),
    rest.length && titled("Further findings", rest),
    rows.filter((row) => row.profile).map(plotByInput),
    unique(rows.map((row) => row.tensor)).map((tensor) => plotByLength(tensor, rows)),
    make("h3", {}, "Every case"),
    make("div", { class: "wide" }, table(["case", "tensor", "max error", "rel L2", "noise", "gain", "detects",
      ...ifQuantized("quant error"), "verdict"],
    rows.map((row) => [row.name + (row.all ? " [all]" : ""), row.tensor, ...row.figures,
      ...ifQuantized(row.quantization ?? null), tag(row)]))),
    make("p", { class: "faint" }, "Noise is the L2 error over that of one rounding, gain is the systematic "
      + "relative error, and a row detects any uniform relative error from that size up. [all] is exhaustive.",
    ifQuantized(" Quant error is the rel L2 that quantising the inputs costs. It is not judged.")),
  ];
}

function overview() {
  const section = (title, lines, more) => lines.length
    && make("details", more, make("summary", {}, `${title} (${lines.length})`), list(lines));
  return [
    make("h2", {}, "The whole run"),
    Object.entries(data.news).map(([title, lines]) => section(title, lines, { open: "" })),
    section("Not checked", data.gaps, { open: "" }),
    make("details", {}, make("summary", {}, "Environment"),
      make("pre", {}, JSON.stringify(data.environment, null, 1))),
  ];
}

function drawDetail() {
  const panel = document.getElementById("detail");
  panel.replaceChildren(make("div", {}, current() ? detailOf(current()) : overview()));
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
addEventListener("hashchange", () => {
  drawDetail();
  // On a narrow screen, the map is below.
  document.getElementById("detail").scrollIntoView({ block: "start" });
});
drawMap();
drawDetail();
