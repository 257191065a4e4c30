// The parts that several screens have.

import { asError, Gone, url } from "./api.js";
import { h } from "./dom.js";
import { capital, duration, flowing, isOutbound, limitOf, NONE, nameOf, percent, scaled } from "./format.js";

/** @import { Feed, Page } from "./page.js" */

/** From this load on, `show` takes a pool for full too. */
export const FULL = 0.85;
const MARKS = { good: "✓", warn: "!", bad: "✕", "": "i" };

/**
 * A report, or why it is not there.
 * @template T
 * @param {Feed<T>} feed
 * @param {(data: T) => Child} draw
 * @returns {Child}
 */
export function when({ data, error }, draw) {
  if (error && !(error instanceof Gone)) return notice("bad", failure(error));
  if (data) return draw(data);
  return h("p.empty", { "aria-busy": "true" }, error ? "Waiting for the daemon…" : "Loading…");
}

/**
 * @param {Child} title
 * @param {Child} content
 * @param {Child} controls
 */
export function card(title, content, controls = null) {
  return h("section.card.stack", null, h("div.row.spread", null, h("h2", null, title), controls), content);
}

/**
 * @param {Child} title
 * @param {Child[]} controls
 */
export function heading(title, ...controls) {
  return h("div.row.spread", null, h("h1", null, title), h("div.row", null, controls));
}

/**
 * @param {Tone} tone
 * @param {Child[]} content
 */
export function notice(tone, ...content) {
  return h(`div.notice.${tone}`, null, h("span.mark", { "aria-hidden": "true" }, MARKS[tone]), content);
}

/** @param {Child[]} content */
export const empty = (...content) => h("p.empty", null, content);
/** @param {Child[]} items */
export const list = (items) =>
  h(
    "ul",
    null,
    items.map((it) => h("li", null, it)),
  );
/** @param {Child[]} content */
export const small = (...content) => h("small", null, content);

/**
 * @param {string} text
 * @param {Tone} tone
 */
export const badge = (text, tone = "") => h(`span.badge.${tone}`, null, text);

/**
 * @param {string} label
 * @param {() => void} onclick
 */
export const button = (label, onclick, classes = "") => h(`button.${classes}`, { type: "button", onclick }, label);

/**
 * The daemon puts names between backticks.
 * @param {string} text
 */
export function prose(text) {
  return text.split(/`([^`]*)`/).map((part, place) => (place % 2 ? h("code", null, part) : part));
}

/** @param {unknown} error */
export const failure = (error) => prose(capital(asError(error).message));

/** @param {number} seconds */
export const rollbackWarning = (seconds) =>
  prose(`The policy goes back in ${duration(seconds)}, unless \`shaper confirm\` follows.`);

/** @param {[string, Child, Child?][]} all Each with its label, its value and a remark. */
export function tiles(all) {
  const drawn = all.map(([label, value, remark]) =>
    h("div.card", null, small(label), h("strong", null, value), small(remark)),
  );
  return h("div.tiles", null, drawn);
}

/**
 * @param {string} name
 * @param {Kind} [kind]
 */
export const urlOf = (name, kind) => url("/show", { name: nameOf({ name, kind }) });

/**
 * @param {{ name: string, kind?: Kind, circuit?: string | null }} subject
 * @returns {Child}
 */
export function link({ name, kind, circuit }) {
  const remark = circuit ? h("span.faint", null, " ", h("bdi", null, name)) : null;
  return [h("a", { href: urlOf(name, kind) }, h("bdi", null, circuit ?? name)), remark];
}

/**
 * @template T
 * @typedef {object} Column
 * @property {Child} title
 * @property {(row: T) => Child} cell
 * @property {"number" | "whole" | "wide"} [style]
 * @property {"ascending" | "descending"} [sorted]
 */

/**
 * @template T
 * @param {T[]} rows
 * @param {(Column<T> | false)[]} columns
 */
export function table(rows, columns) {
  const shown = columns.filter((it) => it !== false);
  const titles = shown.map((it) => h(`th.${it.style ?? ""}`, { scope: "col", "aria-sort": it.sorted }, it.title));
  const cells = (/** @type {T} */ row) => shown.map((it) => h(`td.${it.style ?? ""}`, null, it.cell(row)));
  const body = rows.map((row) => h("tr", null, cells(row)));
  return h("div.scroll", null, h("table", null, h("thead", null, h("tr", null, titles)), h("tbody", null, body)));
}

/**
 * @param {number} share
 * @param {string} label
 * @param {string} [alarm] The word for a meter that is full.
 */
export function meter(share, label, alarm) {
  const figure = h("b", null, alarm ? `${alarm} · ` : "", `${Math.round(share * 100)}%`);
  const track = h("div.track", { style: `--part: ${Math.min(share, 1) * 100}%` });
  return h(`div.meter.${alarm ? "warn" : ""}`, null, h("div.row.spread", null, h("span", null, label), figure), track);
}

/**
 * What passes, beside the limit.
 * @param {(Limited & { load?: number }) | undefined} side
 * @returns {Child}
 */
export function load(side) {
  if (!side) return NONE;
  const limit = limitOf(side);
  if (!limit) return side.rate ? `${flowing(side.passing)}, with a limit of ${side.rate}` : flowing(side.passing);
  const passing = limit.unit === "pps" ? side.passing.packets : side.passing.bytes * 8;
  const share = side.load ?? passing / limit.perSecond;
  const [used, of] = [scaled(passing, limit.unit), scaled(limit.perSecond, limit.unit)];
  const isAlike = used.split(" ")[1] === of.split(" ")[1] || passing === 0;
  return meter(share, `${isAlike ? used.split(" ")[0] : used} of ${of}`, share >= FULL ? "Full" : undefined);
}

/** @param {Traffic[]} sides */
export function dropped(sides) {
  const sum = (/** @type {keyof Traffic} */ key) => sides.reduce((all, it) => all + it[key].packets, 0);
  return sum("dropping") ? sum("dropping") / (sum("dropping") + sum("passing")) : 0;
}

/**
 * The columns of a pool's two directions.
 * @template {Level} T
 * @param {T[]} pools
 * @returns {Column<T>[]}
 */
export function loadColumns(pools) {
  const hasSubscribers = pools.some((pool) => pool.directions.some((it) => /load$/.test(it.carries ?? it.direction)));
  const titles = hasSubscribers ? ["Download", "Upload"] : ["In", "Out"];
  return titles.map((title, place) => ({ title, cell: (pool) => load(sideOf(pool, place)) }));
}

/** @param {Level[]} pools */
export function poolTable(pools) {
  return table(pools, [{ title: "Pool", cell: ({ name }) => link({ name, kind: "pool" }) }, ...loadColumns(pools)]);
}

/**
 * @param {Level} pool
 * @param {number} place 0 for what comes in or is downloaded, and 1 for the other way.
 */
export function sideOf(pool, place) {
  return pool.directions.find((it) => Number(isOutbound(it.carries ?? it.direction)) === place);
}

/** @param {Level} pool */
export const fullness = (pool) => Math.max(0, ...pool.directions.map((it) => it.load));

/** @type {Column<{ share: number }>} */
export const SHARE = { title: "Share", style: "number", cell: (it) => percent(it.share) };

/**
 * One of several options, kept in the URL. The default has an empty value.
 * @param {Page} page
 * @param {string} key
 * @param {string} label
 * @param {Record<string, string>} options The words for each value.
 * @param {string} chosen
 */
export function choice(page, key, label, options, chosen = page.get(key)) {
  const buttons = Object.entries(options).map(([value, words]) =>
    h(
      "button",
      { type: "button", "aria-pressed": String(value === chosen), onclick: () => page.set({ [key]: value }) },
      words,
    ),
  );
  return h("div.choice", { role: "group", "aria-label": label }, buttons);
}

/**
 * A text that is kept in the URL once it is entered.
 * @param {Page} page
 * @param {string} key
 * @param {string} label
 */
export function filter(page, key, label) {
  const onsubmit = (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    page.set({ [key]: String(new FormData(/** @type {HTMLFormElement} */ (event.target)).get(key)).trim() });
  };
  const input = h("input", {
    type: "search",
    name: key,
    value: page.get(key),
    placeholder: label,
    "aria-label": label,
  });
  return h("form.row", { onsubmit }, input, h("button", { type: "submit" }, "Find"));
}
