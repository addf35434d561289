// A pool over time, stacked by site, and what was alive at the point that was clicked.

const timelineSection = document.getElementById("timeline");

class Timeline {
  constructor(pool) {
    this.pool = pool;
    const end = pool.spans.at(-1)[0] / 1e6;
    [this.unit, this.unitSeconds] = end < 600 ? ["s", 1] : end < 18000 ? ["min", 60] : ["h", 3600];
    this.times = pool.spans.map(([microseconds]) => microseconds / 1e6 / this.unitSeconds);
    this.sites = pool.sites.map((site) => {
      const levels = new Float64Array(pool.spans.length);
      site.changes.forEach(([from, bytes], at) => levels.fill(bytes, from, site.changes[at + 1]?.[0]));
      return { ...site, levels };
    });
    this.box = timelineSection.querySelector(".plot");
    this.marker = element("div", { className: "chosen" });
    this.plot = new uPlot(this.options(), this.columns(), this.box);
    this.plot.over.append(this.marker);
    this.listen();
    this.choose(pool.peak.span ?? 0);
    const [min, max] = pool.busy.map((microseconds) => microseconds / 1e6 / this.unitSeconds);
    if (max > min) this.plot.setScale("x", { min: Math.max(min, this.times[0]), max });
  }

  // The highest level, the total, and the coloured sites from the top of their stack down.
  columns() {
    const [, unit] = unitFor(this.pool.peak.bytes);
    let sum = this.times.map(() => 0);
    const stacked = this.coloured().map(({ levels }) => (sum = sum.map((below, at) => below + levels[at])));
    const totals = [3, 2].map((field) => this.pool.spans.map((span) => span[field]));
    return [this.times, ...[...totals, ...stacked.reverse()].map((all) => all.map((bytes) => bytes / unit))];
  }

  coloured() {
    return this.sites.filter((site) => site.colour);
  }

  options() {
    const ink = { stroke: () => themed("faint"), ticks: { stroke: () => themed("grid") } };
    const axis = { ...ink, grid: { stroke: () => themed("grid"), width: 1 }, labelFont: "13px sans-serif" };
    const shape = (align) => ({ paths: uPlot.paths.stepped({ align }), points: { show: false } });
    const area = (fill) => ({ ...shape(1), fill, stroke: fill, width: 0 });
    return {
      ...this.size(),
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { dist: 5 } },
      scales: { x: { time: false }, y: { range: (_, low, high) => [0, high * 1.05 || 1] } },
      axes: [
        { ...axis, label: `time (${this.unit})` },
        { ...axis, label: unitFor(this.pool.peak.bytes)[0] },
      ],
      series: [
        {},
        { ...shape(-1), stroke: () => themed("ink"), width: 1 },
        area(() => themed("neutral")),
        ...this.coloured().reverse().map((site) => area(site.colour)),
      ],
      hooks: { draw: [() => this.placeMarker()] },
    };
  }

  size() {
    return { width: this.box.clientWidth, height: 320 };
  }

  listen() {
    const over = this.plot.over;
    let pressedAt = 0;
    over.onpointerdown = ({ clientX }) => (pressedAt = clientX);
    over.onpointerup = ({ clientX }) => {
      if (Math.abs(clientX - pressedAt) >= 5) return;
      const x = clientX - over.getBoundingClientRect().left;
      const peak = this.pool.peak.span;
      const isOnPeak = peak !== null && Math.abs(this.plot.valToPos(this.times[peak], "x") - x) <= 3;
      const time = this.plot.posToVal(x, "x");
      this.choose(isOnPeak ? peak : Math.max(0, this.times.findLastIndex((own) => own <= time)));
    };
    this.box.onkeydown = ({ key }) => {
      const next = this.chosen + { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (next in this.times) this.choose(next);
    };
    for (const button of timelineSection.querySelectorAll("[data-zoom]")) {
      button.onclick = () => this.zoom(Number(button.dataset.zoom));
    }
    timelineSection.querySelector("[data-peak]").onclick = () => {
      this.choose(this.pool.peak.span ?? 0);
      this.zoom(1);
    };
  }

  // Around the chosen point.
  zoom(factor) {
    const [first, last, shown] = [this.times[0], this.times.at(-1), this.plot.scales.x];
    const width = Math.min(Math.max((shown.max - shown.min) * factor, (last - first) / 1e4), last - first);
    const min = Math.min(Math.max(this.times[this.chosen] - width / 2, first), last - width);
    this.plot.setScale("x", { min, max: min + width });
  }

  placeMarker() {
    if (this.chosen === undefined) return;
    const { min, max } = this.plot.scales.x;
    const time = this.times[this.chosen];
    this.marker.hidden = !(time >= min && time <= max);
    this.marker.style.left = `${this.plot.valToPos(time, "x") - 1}px`;
    Object.assign(this.box.dataset, { from: min, to: max });
  }

  choose(at) {
    this.chosen = at;
    const { about, peak, spans } = this.pool;
    const [, steps, bytes] = spans[at];
    const after = steps > 0 ? `, after step ${steps.toLocaleString("en")}` : "";
    const then = `Alive at ${this.times[at].toFixed(3)} ${this.unit}${after}: ${about}${size(bytes)}`;
    const [title, total, sites] =
      at === peak.span
        ? [`Alive at the peak: ${peak.text}`, peak.bytes, peak.sites]
        : [then, bytes, this.sites.map((site) => ({ ...site, bytes: site.levels[at] }))];
    const shown = sites.filter((site) => site.bytes > 0).sort((a, b) => b.bytes - a.bytes).slice(0, 10);
    const rest = shown.reduce((left, site) => left - site.bytes, total);
    if (rest > 0) shown.push({ line: "all other sites", bytes: rest });

    const row = (site) => {
      const swatch = element("i", { style: `background: ${site.colour ?? "var(--neutral)"}` });
      const figure = element("td", {}, about + size(site.bytes));
      figure.dataset.value = site.bytes;
      const code = element("td", { className: "code" }, site.code ?? "");
      return element("tr", {}, figure, element("td", {}, swatch, site.line), code);
    };
    timelineSection.querySelector("h3").textContent = title;
    timelineSection.querySelector("tbody").replaceChildren(...shown.map(row));
    this.placeMarker();
  }
}

let timeline;
offer(timelineSection, DATA.timelines, (pool) => {
  timeline?.plot.destroy();
  timeline = new Timeline(pool);
});
addEventListener("resize", () => timeline?.plot.setSize(timeline.size()));
matchMedia("(prefers-color-scheme: dark)").onchange = () => timeline?.plot.redraw(false, true);
