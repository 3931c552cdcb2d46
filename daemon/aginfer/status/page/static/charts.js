// Charts are drawn in a box of 100 by 100, which is stretched to fit. Their colours come from the style sheet.
import { duration } from "./format.js";

function shape(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

// The history of a young daemon is spread over the whole width.
export const timeAxis = ({ covered_s, load }) => ({ slots: load.series.length, seconds: covered_s });

// The points of each run of known values. The latest is at the right edge.
function runs(series, axis, top) {
  const found = [[]];
  const x = (index) => 100 * (1 - (series.length - index) / axis.slots);
  series.forEach((value, index) => {
    if (value === null) return found.push([]);
    const y = 100 * (1 - value / top);
    if (!found.at(-1).length) found.at(-1).push([x(index), y]);
    found.at(-1).push([x(index + 1), y]);
  });
  return found.filter((run) => run.length);
}

const outline = (points) => points.map((run) => `M${run.join("L")}`).join("");
const area = (points) => points.map((run) => `M${run[0][0]},100L${run.join("L")}V100Z`).join("");

function fill(chart, title, shapes) {
  const attributes = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title} over time` };
  (chart.firstChild ?? chart.appendChild(shape("svg", attributes))).replaceChildren(...shapes);
}

// `limit` is drawn as a dashed line, and `least` is the lowest that the top of the chart may stand for.
export function drawLine(chart, axis, { title, series, format, limit = 0, least = 0 }) {
  const top = 1.15 * Math.max(limit, least, ...series) || 1;
  const points = runs(series, axis, top);
  const shapes = [shape("path", { class: "area", d: area(points) }), shape("path", { class: "line", d: outline(points) })];
  if (limit) shapes.push(shape("path", { class: "limit", d: `M0,${100 * (1 - limit / top)}H100` }));
  fill(chart, title, shapes);
  chart.onpointermove = ({ clientX }) => {
    const { right, width } = chart.getBoundingClientRect();
    const back = Math.max(0, (right - clientX) / width);
    const value = series.at(-1 - Math.floor(back * axis.slots)) ?? null;
    chart.dataset.readout = value === null ? "" : `${format(value)}, ${duration(back * axis.seconds)} ago`;
  };
}

// Each layer is a series of shares, and lies on the one before.
export function drawStack(chart, axis, title, layers) {
  let below = [];
  const shapes = Object.entries(layers).map(([name, series]) => {
    const floor = runs(below, axis, 1);
    below = series.map((share, index) => (share === null ? null : share + (below[index] ?? 0)));
    return shape("path", { class: `layer ${name}`, d: area(runs(below, axis, 1)) + area(floor) });
  });
  fill(chart, title, shapes);
}

export function drawBar(bar, parts, total) {
  const shown = Object.entries(parts).filter(([, size]) => size > 0);
  bar.replaceChildren(...shown.map(([name, size]) => {
    const part = Object.assign(document.createElement("span"), { className: name });
    part.style.width = `${(100 * size) / total}%`;
    return part;
  }));
}

export function drawTimeline(svg, stretches, spanS) {
  svg.replaceChildren(...stretches.map(([kind, fromAgoS, toAgoS]) => {
    const width = Math.max(0.6, (100 * (fromAgoS - toAgoS)) / spanS);
    return shape("rect", { class: kind, x: 100 * (1 - toAgoS / spanS) - width, width, height: 1 });
  }));
}
