"use strict";
// Everything from the results becomes a text node, and never markup.

const data = JSON.parse(document.getElementById("data").textContent);

function make(tag, attributes, ...children) {
  const drawn = ["svg", "line", "circle", "rect", "text", "title"].includes(tag);
  const node = drawn
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(2)) if (child) node.append(child);
  return node;
}

function brief(value) {
  if (value === null) return "-";
  if (!Number.isFinite(value)) return "inf";
  const plain = value === 0 || (Math.abs(value) >= 0.01 && Math.abs(value) < 1e5);
  return plain ? String(Number(value.toPrecision(3))) : value.toExponential(1).replace(".0e", "e").replace("+", "");
}
