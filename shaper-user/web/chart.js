// Charts over time. Each line has a pattern of its own, and the arrow keys read its values out.

import { h } from "./dom.js";
import { clock, DAY, date, day, exactClock, HOUR, MINUTE, moment, NONE } from "./format.js";

/** @import { Page } from "./page.js" */

/**
 * @typedef {{ from: number, until: number, value: number }} Point In order, with times in milliseconds.
 * @typedef {{ label: string, pattern: "solid" | "dashed" | "dotted", points: Point[] }} Series
 * @typedef {{ since: number, until: number }} Span
 * @typedef {object} Chart
 * @property {string} title
 * @property {Span} span
 * @property {Series[]} series
 * @property {(value: number) => string} format
 * @property {boolean} [hasGaps] Where a point is missing, the value is unknown and not zero.
 */

const VIEW = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" };

/**
 * @param {Page} page
 * @param {Chart} chart
 */
export function chart(page, { title, span, series, format, hasGaps = false }) {
  const top = roundUp(Math.max(...series.map(peak)) || 1000);
  const picked = page.cursors.get(title);
  const pick = (/** @type {number | undefined} */ time) => {
    if (time === undefined) page.cursors.delete(title);
    else page.cursors.set(title, time);
    page.app.redraw();
  };
  const onpointermove = (/** @type {PointerEvent} */ event) => {
    const { left, width } = /** @type {Element} */ (event.currentTarget).getBoundingClientRect();
    pick(span.since + ((event.clientX - left) / width) * (span.until - span.since));
  };
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    const times = series
      .flatMap((it) => it.points.map((point) => (point.from + point.until) / 2))
      .sort((a, b) => a - b);
    if (event.key === "ArrowLeft") pick(times.findLast((it) => it < (picked ?? Infinity)) ?? picked);
    if (event.key === "ArrowRight") pick(times.find((it) => it > (picked ?? -Infinity)) ?? picked);
  };

  const keys = series.map((it) => {
    const point =
      picked === undefined ? undefined : it.points.find(({ from, until }) => from <= picked && picked < until);
    const value = picked === undefined ? peak(it) : (point?.value ?? (hasGaps ? undefined : 0));
    const sample = h("svg.key", { "aria-hidden": "true" }, h(`path.${it.pattern}`, { d: "M0 4H22" }));
    return h("span.whole", null, sample, `${it.label} `, h("b", null, value === undefined ? NONE : format(value)));
  });
  const at = h("span.faint", null, picked === undefined ? "Peak:" : `${timeFormat(span, true)(picked)}:`);
  const lines = series.map((it) => line(it, span, top, hasGaps));
  const levels = [1, 0.5].map((part) =>
    h("div.level", { style: `--at: ${part * 100}%` }, h("span", null, format(top * part))),
  );
  const cursor = picked === undefined ? null : h("div.cursor", { style: `--at: ${place(picked, span)}%` });
  const leave = () => pick(undefined);
  return h(
    "figure",
    { tabindex: 0, "aria-label": `${title}. The arrow keys move through it.`, onkeydown, onblur: leave },
    h("figcaption.row", { "aria-live": picked === undefined ? "off" : "polite" }, at, keys),
    h("div.plot", { onpointermove, onpointerleave: leave }, levels, h("svg", VIEW, lines), cursor),
    axis(span),
  );
}

/**
 * @param {Point[]} points
 * @param {Span} span
 * @param {number} top
 */
export function sparkline(points, span, top) {
  return h("svg.spark", VIEW, line({ label: "", pattern: "solid", points }, span, top, false));
}

/**
 * Marks round times.
 * @param {Span} span
 */
export function axis(span) {
  const steps = [10_000, 30_000, MINUTE, 10 * MINUTE, HOUR, 4 * HOUR, DAY, 2 * DAY, 5 * DAY, 15 * DAY, 61 * DAY];
  const step = steps.find((it) => (span.until - span.since) / it <= 6.5) ?? 90 * DAY;
  const offset = new Date(span.until).getTimezoneOffset() * MINUTE;
  const marks = [];
  for (let time = Math.ceil((span.since - offset) / step) * step + offset; time <= span.until; time += step) {
    marks.push(h("span", { style: `--at: ${place(time, span)}%` }, timeFormat(span, false)(time)));
  }
  return h("div.axis", { "aria-hidden": "true" }, marks);
}

/**
 * In percent of the width.
 * @param {number} time
 * @param {Span} span
 */
export function place(time, { since, until }) {
  return Math.min(Math.max(((time - since) / (until - since)) * 100, 0), 100);
}

/** @param {{ points: Point[] }} series */
export function peak({ points }) {
  return Math.max(0, ...points.map((it) => it.value));
}

/**
 * Steps, since each value is the mean of its period.
 * @param {Series} series
 * @param {Span} span
 * @param {number} top
 * @param {boolean} hasGaps
 */
function line({ points, pattern }, span, top, hasGaps) {
  const steps = points.map(({ from, until, value }, index) => {
    const y = 100 - Math.min(value / top, 1) * 100;
    const start = points[index - 1]?.until === from ? `V${y}` : `M${place(from, span)} ${hasGaps ? y : `100V${y}`}`;
    return `${start}H${place(until, span)}${hasGaps || points[index + 1]?.from === until ? "" : "V100"}`;
  });
  const d = steps.join("");
  return [pattern === "solid" && !hasGaps && h("path.solid.area", { d }), h(`path.${pattern}`, { d })];
}

/**
 * @param {Span} span
 * @param {boolean} isExact
 */
function timeFormat({ since, until }, isExact) {
  if (until - since <= 4 * MINUTE) return exactClock;
  if (until - since <= 2 * DAY) return isExact ? moment : clock;
  return isExact ? date : day;
}

/** @param {number} value */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return unit * ([2, 4, 6, 8].find((it) => it * unit >= value) ?? 10);
}
