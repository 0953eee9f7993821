
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [1000, 320, 48, 24, 28];
// JSON has "inf" and "nan" as words.
const figure = (x) => (typeof x === "string" ? Infinity : x);
const calls = data.calls.map((call, at) => (
  { ...call, at, own: figure(call.own), noise: figure(call.noise), inherited: figure(call.inherited) }
));
const isFinding = (call) => !["pass", "skipped"].includes(call.status);

function plot() {
  const drawn = calls.filter((call) => call.status !== "skipped");
  const powers = drawn.flatMap((call) => [call.own, call.inherited])
    .filter((x) => x > 0 && x < Infinity).map(Math.log10);
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b), powers[0] ?? 0) + 0.05);
  const low = Math.max(Math.floor(powers.reduce((a, b) => Math.min(a, b), high - 1)), high - 10);
  // Zero has a line of its own, below the smallest power.
  const step = (HEIGHT - TOP - BOTTOM) / (high - low + 0.5);
  const y = (x) => TOP + step * (high - (x ? Math.min(Math.max(Math.log10(x), low), high) : low - 0.5));
  const x = (at) => LEFT + ((WIDTH - LEFT - 8) * at) / drawn.length;
  const svg = make("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Error by depth" });
  for (let power = low - 1; power <= high; power++) {
    const [level, label] = power < low ? [y(0), "0"] : [y(10 ** power), `1e${power}`];
    svg.append(make("line", { class: "grid", x1: LEFT, x2: WIDTH, y1: level, y2: level }));
    svg.append(make("text", { x: LEFT - 6, y: level + 4, "text-anchor": "end" }, label));
  }
  drawn.forEach((call, at) => {
    const [here, next] = [call, drawn[at + 1] ?? call].map((each) => y(each.inherited));
    svg.append(make("line", { class: "inherited", x1: x(at), x2: x(at + 1), y1: here, y2: here }));
    svg.append(make("line", { class: "inherited", x1: x(at + 1), x2: x(at + 1), y1: here, y2: next, opacity: 0.25 }));
  });
  const first = drawn.find((call) => ["fail", "error"].includes(call.status));
  drawn.forEach((call, at) => {
    const said = `${call.call}, ${call.tensor}: own ${brief(call.own)}, inherited ${brief(call.inherited)}`;
    const [cx, cy] = [x(at + 0.5), y(call.own ?? (isFinding(call) ? Infinity : 0))];
    const dot = make("circle", { class: call.status, cx, cy, r: isFinding(call) ? 4.5 : 2.5 }, make("title", {}, said));
    dot.addEventListener("click", () => { location.hash = `call${call.at}`; });
    svg.append(dot);
    if (call === first) {
      const side = cx > WIDTH / 2 ? "end" : "start";
      svg.append(make("text", { x: cx, y: cy - 10, "text-anchor": side, "font-weight": 600 }, call.call));
    }
  });
  svg.append(make("text", { x: LEFT, y: HEIGHT - 6 }, drawn[0]?.call));
  svg.append(make("text", { x: WIDTH, y: HEIGHT - 6, "text-anchor": "end" }, drawn.at(-1)?.call));
  return svg;
}

function line(call) {
  return make("tr", { id: `call${call.at}` },
    make("td", {}, call.call),
    make("td", {}, call.tensor),
    [call.own, call.noise, call.inherited].map((x) => make("td", { class: "number" }, brief(x))),
    make("td", {},
      make("span", { class: `tag ${call.status}` }, call.status), ` ${call.detail}`,
      call.commands.map((command) => make("pre", {}, command))));
}

const [state, only] = ["state", "only"].map((id) => document.getElementById(id));
const list = () => document.getElementById("calls").replaceChildren(
  ...calls.filter((call) => !only.checked || isFinding(call)).map(line));
state.append(data.red ? "red" : "green");
state.className = data.red ? "fail" : "pass";
document.getElementById("summary").append(...data.summary.map((text) => make("p", {}, text)));
document.getElementById("plot").append(plot());
only.addEventListener("change", list);
list();
