const filters = document.getElementById("filters");
const [LOST, NORMAL, LARGEST] = data.limits;
const percent = (share) => (share ? (share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`) : "0");
const isOver = (row) => row.headroom !== null && row.headroom < 0;
const isLossy = (row) => row.underflow > 0.01;

// One axis for all rows. It ends a little beyond the format, and what lies further piles up there.
const margin = Math.min(20, (LARGEST - LOST) / 2);
const [left, right] = [Math.floor(LOST - margin), Math.ceil(LARGEST + margin / 2)];
const clamp = (exponent) => Math.min(Math.max(exponent, left), right - 1);
const width = (bits) => `${(100 * bits) / (right - left)}%`;
const across = (exponent) => width(exponent - left);

function zoneOf(exponent) {
  if (exponent < LOST) return "lost";
  return exponent < NORMAL ? "subnormal" : exponent < LARGEST ? "normal" : "over";
}

function histogram(row) {
  const counts = new Map();
  for (const [exponent, count] of Object.entries(row.histogram)) {
    counts.set(clamp(exponent), (counts.get(clamp(exponent)) ?? 0) + count);
  }
  const total = [...counts.values()].reduce((sum, count) => sum + count, 0);
  const most = Math.max(...counts.values());
  const bar = ([exponent, count]) => {
    const height = Math.max(2, (24 * count) / most); // so that a rare value shows too
    return make("rect",
      { x: across(exponent), width: width(0.9), y: 26 - height, height, class: zoneOf(exponent) },
      make("title", {}, `2^${exponent}: ${percent(count / total)}`));
  };
  const peak = across(Math.min(Math.max(Math.log2(row.max_abs), left), right));
  return make("svg", { role: "img", "aria-label": `${row.module}, ${row.pass}` },
    make("rect", { x: across(LOST), width: width(LARGEST - LOST), height: 26, class: "range" }),
    [...counts].map(bar),
    row.max_abs && make("line", { x1: peak, x2: peak, y1: 0, y2: 26, class: "largest" }));
}

function cellsOf(row) {
  if (!row) return make("td", { colspan: 4 });
  const isFirst = data.first && data.first[0] === row.module && data.first[1] === row.pass;
  const number = (text, kind) => make("td", { class: `number ${kind || ""}` }, text);
  return [
    make("td", { class: isFirst ? "plot first" : "plot" }, histogram(row)),
    number(brief(row.max_abs), isOver(row) && "over"),
    number(row.headroom === null ? "-" : row.headroom.toFixed(1), isOver(row) && "over"),
    number(percent(row.underflow), isLossy(row) && "lost"),
  ];
}

function headOf(pass) {
  const tick = (exponent) => [
    make("text", { x: across(exponent), y: 16 }, `2^${Math.round(exponent)}`),
    make("line", { x1: across(exponent), x2: across(exponent), y1: 20, y2: 26, class: "largest" }),
  ];
  const ticks = NORMAL - LOST > (right - left) / 10 ? data.limits : [LOST, LARGEST];
  return [
    make("th", { class: "plot" }, `${pass}, against ${data.dtype}`, make("svg", {}, ticks.map(tick))),
    ["largest", "headroom", "lost"].map((text) => make("th", { class: "number" }, text)),
  ];
}

function draw() {
  const { module, passes, trouble } = Object.fromEntries(new FormData(filters));
  const shown = passes.split(" ");
  const modules = new Map();
  for (const row of shown.flatMap((pass) => data.rows.filter((each) => each.pass === pass))) {
    modules.set(row.module, { ...modules.get(row.module), [row.pass]: row });
  }
  const lines = [...modules]
    .filter(([name]) => name.toLowerCase().includes(module.trim().toLowerCase()))
    .filter(([, rows]) => !trouble || Object.values(rows).some((row) => isOver(row) || isLossy(row)))
    .map(([name, rows]) =>
      make("tr", {}, make("th", { scope: "row" }, name), shown.map((pass) => cellsOf(rows[pass]))));
  const head = make("tr", {}, make("th", {}), shown.map((pass) => headOf(pass).flat()));
  document.getElementById("modules").replaceChildren(lines.length
    ? make("table", {}, make("thead", {}, head), make("tbody", {}, lines))
    : make("p", {}, "No module matches."));
}

const paragraphs = (lines) => lines.map((line) => make("p", {}, line));
const state = document.getElementById("state");
state.textContent = data.state;
state.className = { overflow: "over", incomplete: "subnormal", "no overflow": "normal" }[data.state];
document.getElementById("summary").append(
  make("p", {}, data.title),
  make("div", { id: "overflow" }, paragraphs(data.overflow)),
  make("p", { id: "advice" }, data.advice),
  ...paragraphs(data.summary));
filters.addEventListener("input", draw);
filters.addEventListener("submit", (event) => event.preventDefault());
draw();
