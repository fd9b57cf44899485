// One card: a headline figure over lines in time. Pointing at the lines reads past values.

import { element, shape } from "./dom.js";
import { duration } from "./format.js";

// The drawing is this wide and high, and is stretched to fit.
const size = 100;
const shortestSpan = 30;

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value * 0.999);
}

// runs splits points where a value is not known.
function runs(points, key) {
  const all = [[]];
  for (const point of points) {
    if (Number.isFinite(point[key])) all.at(-1).push(point);
    else all.push([]);
  }
  return all.filter((run) => run.length > 0);
}

export class Chart {
  #spec;
  #points = [];
  #pointer; // the share of the width at which it rests
  #headline = element("p", "headline");
  #detail = element("p", "muted");
  #top = element("span", "");
  #from = element("span", "");
  #to = element("span", "");
  #cursor = shape("path", { class: "cursor" });
  #lines;

  constructor(spec) {
    this.#spec = spec;
    this.#lines = spec.lines.map(([key, label, tone]) => ({
      key,
      label,
      area: shape("path", { class: `area ${tone}` }),
      line: shape("path", { class: `line ${tone}` }),
      legend: element("span", tone),
    }));
    const svg = shape("svg", { viewBox: `0 0 ${size} ${size}`, preserveAspectRatio: "none", "aria-hidden": true });
    const grid = shape("path", { class: "grid", d: [0, size / 2, size].map((y) => `M0 ${y}H${size}`).join("") });
    svg.append(grid, ...this.#lines.flatMap((l) => [l.area, l.line]), this.#cursor);
    svg.addEventListener("pointermove", (event) => {
      const box = svg.getBoundingClientRect();
      this.#pointer = (event.clientX - box.left) / box.width;
      this.#draw();
    });
    svg.addEventListener("pointerleave", () => {
      this.#pointer = undefined;
      this.#draw();
    });
    const plot = element("div", "plot", element("div", "axis", this.#top), svg, element("div", "axis", this.#from, this.#to));
    const legend = element("p", "legend", ...this.#lines.map((l) => l.legend));
    this.card = element("article", "card chart", element("h2", "", spec.title), this.#headline, this.#detail, plot, legend);
    this.card.id = spec.id;
  }

  update(status, points) {
    this.#headline.textContent = this.#spec.headline(status);
    this.#detail.textContent = this.#spec.detail(status);
    this.#points = points;
    this.#draw();
  }

  #draw() {
    const { format, least, logFrom } = this.#spec;
    const points = this.#points;
    const now = points.at(-1).at;
    const span = Math.max(shortestSpan, now - points[0].at);
    const values = points.flatMap((point) => this.#lines.map((l) => point[l.key])).filter(Number.isFinite);
    const top = roundUp(Math.max(least, ...values));
    const x = (point) => size * (1 - (now - point.at) / span);
    const height = (value) => (logFrom ? Math.log(Math.max(1, value / logFrom)) : value);
    const y = (value) => size * (1 - height(value) / height(top));
    const pointing = this.#pointer !== undefined;
    const distance = (point) => Math.abs(x(point) - size * (this.#pointer ?? 1));
    const read = points.reduce((a, b) => (distance(a) < distance(b) ? a : b));

    for (const { key, label, area, line, legend } of this.#lines) {
      const trace = (run) => `M${run.map((point) => `${x(point).toFixed(2)} ${y(point[key]).toFixed(2)}`).join("L")}`;
      const pieces = runs(points, key);
      line.setAttribute("d", pieces.map((run) => `${trace(run)}h0`).join("")); // h0 makes a lone point a dot
      area.setAttribute("d", pieces.map((run) => `${trace(run)}V${size}H${x(run[0])}z`).join(""));
      legend.textContent = `${label} ${format(read[key])}`;
    }
    this.#cursor.setAttribute("d", pointing ? `M${x(read)} 0V${size}` : "");
    this.#top.textContent = format(top) + (logFrom ? ", log scale" : "");
    this.#from.textContent = `${duration(span)} ago`;
    this.#to.textContent = pointing ? new Date(read.at * 1000).toLocaleTimeString() : "now";
  }
}
