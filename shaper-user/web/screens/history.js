// Charts of the history, and of what has passed while a screen is open.

import { chart } from "../chart.js";
import { h } from "../dom.js";
import { bitRate, capital, MINUTE, milliseconds, scaled } from "../format.js";
import { empty, small } from "../widgets.js";

/** @import { Point, Series, Span } from "../chart.js" */
/** @import { Page } from "../page.js" */

/** The options of a choice. A day is the default of `usage` too. */
export const RANGES = { "1h": "Hour", "": "Day", "7d": "Week", "30d": "Month", "365d": "Year" };
const LIVE_SPAN = 3 * MINUTE;

/**
 * @param {Usage} usage
 * @returns {Span}
 */
export function spanOf({ since, until }) {
  return { since: Date.parse(since), until: Date.parse(until) };
}

/**
 * @param {Usage} usage
 * @param {(period: Period, seconds: number) => number | undefined} read
 * @returns {Point[]}
 */
export function pointsOf(usage, read) {
  return (usage.accounts[0]?.periods ?? []).flatMap((period) => {
    const [from, until] = [Date.parse(period.start), Date.parse(period.end)];
    // The last period is still running, and has no rate worth showing in its first seconds.
    const seconds = (Math.min(Date.parse(usage.read_at), until) - from) / 1000;
    const value = seconds < 10 ? undefined : read(period, seconds);
    return value === undefined ? [] : [{ from, until, value }];
  });
}

/**
 * @param {Page} page
 * @param {Usage} usage
 * @param {Way[]} sides Those that the subject has now, for their names.
 * @returns {Child}
 */
export function pastTraffic(page, usage, sides) {
  const [account] = usage.accounts;
  if (!account?.periods.length) return empty("Nothing was counted in this time.");
  const ways = account.directions.map(({ direction, passed }, place) => {
    const label = capital(sides.find((it) => it.direction === direction)?.carries ?? direction);
    const points = pointsOf(usage, (it, seconds) => ((it.directions[place]?.passed.bytes ?? 0) * 8) / seconds);
    return { label, points, bytes: passed.bytes };
  });
  const used = ways
    .filter((it) => it.bytes > 0)
    .sort((a, b) => Number(b.label === "Download") - Number(a.label === "Download"));
  /** @type {Series[]} */
  const series = used.map((it, place) => ({ ...it, pattern: place ? "dashed" : "solid" }));
  const drops = pointsOf(
    usage,
    ({ directions: [a, b] }, seconds) => ((a.dropped.bytes + b.dropped.bytes) * 8) / seconds || undefined,
  );
  series.push({ label: "Dropped", pattern: "dotted", points: drops });
  const totals = used.map((it) => `${it.label} ${scaled(it.bytes, "B")} in all. `);
  const step = `Each step is the mean of ${usage.period_seconds === 300 ? "five minutes" : "a day"}.`;
  return h(
    "div",
    null,
    chart(page, { title: "Past traffic", span: spanOf(usage), series, format: bitRate }),
    small(totals, step),
  );
}

/**
 * @param {Page} page
 * @param {Usage} usage
 */
export function pastRoundTrips(page, usage) {
  /** @type {Series[]} */
  const all = [
    { label: "Round trip, near side", pattern: "solid", points: pointsOf(usage, (it) => it.rtt.near?.p50_ms) },
    { label: "Far side", pattern: "dashed", points: pointsOf(usage, (it) => it.rtt.far?.p50_ms) },
  ];
  const series = all.filter((it) => it.points.length);
  return (
    series.length > 0 &&
    chart(page, { title: "Past round trips", span: spanOf(usage), series, format: milliseconds, hasGaps: true })
  );
}

/** The rates of the last minutes, as this page has read them. */
export class Trace {
  /** @type {Series[]} */
  #series = [];
  #last = 0;

  /**
   * @param {[string, Series["pattern"], number][]} rates Each with its label and its pattern.
   * @param {number} period The seconds between two readings.
   */
  add(rates, period) {
    const until = Date.now();
    // A longer pause is a gap, in which the tab was hidden or the daemon was away.
    const from = until - this.#last < 3000 * period ? this.#last : until - 1000;
    this.#last = until;
    this.#series = rates.map(([label, pattern, value], place) => {
      const kept = this.#series[place]?.points.filter((it) => it.until > until - LIVE_SPAN) ?? [];
      return { label, pattern, points: [...kept, { from, until, value }] };
    });
  }

  /** @param {Page} page */
  draw(page) {
    const first = this.#series[0]?.points[0]?.from ?? this.#last;
    const since = Math.max(first, this.#last - LIVE_SPAN);
    const span = { since, until: Math.max(this.#last, since + MINUTE) };
    return chart(page, { title: "Live traffic", span, series: this.#series, format: bitRate, hasGaps: true });
  }
}
