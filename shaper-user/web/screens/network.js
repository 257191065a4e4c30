// Which link is full, and when?

import { asError, ask, url } from "../api.js";
import { sparkline } from "../chart.js";
import { h } from "../dom.js";
import { bitRate, clock, counted, limitOf, MINUTE, milliseconds, percent, resent } from "../format.js";
import { QUICKLY, sleep } from "../page.js";
import {
  button,
  dropped,
  empty,
  FULL,
  fullness,
  heading,
  link,
  loadColumns,
  prose,
  sideOf,
  small,
  table,
  when,
} from "../widgets.js";
import { pointsOf, spanOf } from "./history.js";

/** @import { Feed, Page } from "../page.js" */
/** @typedef {Branch & { depth: number, below: number }} Row */

/** A tree with more pools starts folded, but for the way to those that are full. */
const SHOWN_WHOLE = 30;
const ROWS_AT_ONCE = 200;
const HISTORY_LASTS = 5 * MINUTE;

/** The higher comes first. @type {Record<string, (pool: Branch) => number>} */
const ORDERS = {
  "": (it) => sideOf(it, 0)?.load ?? 0,
  upload: (it) => sideOf(it, 1)?.load ?? 0,
  rtt: (it) => it.rtt.near?.p50_ms ?? 0,
  resent: (it) => resent(it) ?? 0,
  dropped: (it) => dropped(it.directions),
  name: () => 0,
};

/** @param {Page} page */
export function network(page) {
  /** The place of each pool. It stands until somebody sorts, so that rows hold still. @type {Map<string, number>} */
  let places = new Map();
  /** @type {Set<string> | undefined} */
  let unfolded;
  let most = ROWS_AT_ONCE;
  /** @type {Map<string, { at: number, usage: Usage | Error }>} */
  const days = new Map();

  /** @param {Branch[]} pools */
  function sort(pools) {
    const score = ORDERS[page.get("sort")] ?? fullness;
    const byName = new Intl.Collator(undefined, { numeric: true }).compare;
    const sorted = pools.toSorted((a, b) => score(b) - score(a) || byName(a.name, b.name));
    places = new Map(sorted.map((it, place) => [it.name, place]));
  }

  /** @type {Feed<Tree>} */
  const tree = page.feed("tree", () => ({ top: 0 }), {
    every: 1,
    first: QUICKLY,
    took({ pools }) {
      if (pools.some((it) => !places.has(it.name))) sort(pools);
      unfolded ??= firstUnfolded(pools);
    },
  });

  /** Reads the last day of the rows that are in view, one after another. */
  async function readDays() {
    while (page.isOpen) {
      const cells = [...document.querySelectorAll("[data-pool]")];
      const names = cells.filter(isInView).map((it) => it.getAttribute("data-pool") ?? "");
      const name = names.find((it) => Date.now() - (days.get(it)?.at ?? 0) > HISTORY_LASTS);
      if (name === undefined || tree.error) {
        await sleep(0.2);
        continue;
      }
      const usage = await /** @type {Promise<Usage>} */ (ask(url("/v1/usage", { name: `pool:${name}` }))).catch(
        asError,
      );
      days.set(name, { at: Date.now() - (usage instanceof Error ? 0.95 * HISTORY_LASTS : 0), usage });
      page.app.redraw();
    }
  }
  void readDays();

  /** @param {Set<string>} names */
  function unfold(names) {
    unfolded = names;
    page.follow();
  }

  /** @param {Row} row */
  function branch({ name, depth, below }) {
    const isOpen = unfolded?.has(name) ?? false;
    const onclick = () =>
      unfold(new Set(isOpen ? [...(unfolded ?? [])].filter((it) => it !== name) : unfolded?.add(name)));
    const state = {
      type: "button",
      "aria-expanded": String(isOpen),
      "aria-label": `${counted(below, "pool")} below ${name}`,
      onclick,
    };
    const fold = below ? h("button.plain", state, isOpen ? "▾" : "▸") : h("span");
    return h("div.branch", { style: `--depth: ${depth}` }, fold, h("span", null, link({ name, kind: "pool" })));
  }

  /**
   * @param {string} key
   * @param {import("../widgets.js").Column<Row>} column
   * @returns {import("../widgets.js").Column<Row>}
   */
  function sortable(key, column) {
    const sorted = key !== page.get("sort") ? undefined : key === "name" ? "ascending" : "descending";
    const onclick = () => {
      page.set({ sort: key });
      sort(tree.data?.pools ?? []);
    };
    const arrow = sorted && h("span", { "aria-hidden": "true" }, sorted === "ascending" ? " ↑" : " ↓");
    return { ...column, sorted, title: h("button.plain", { type: "button", onclick }, column.title, arrow) };
  }

  /** @param {Tree} tree */
  function draw({ pools }) {
    if (!pools.length)
      return empty(prose("This policy has no pools. A `[[pool]]` stands for a link that rules or subscribers share."));
    const rows = flatten(pools, places, unfolded ?? new Set());
    const loads = loadColumns(rows).map((column, place) => sortable(place ? "upload" : "", column));
    const drawn = table(rows.slice(0, most), [
      sortable("name", { title: "Pool", cell: branch }),
      ...loads,
      sortable("rtt", { title: "Round trip", style: "number", cell: (it) => milliseconds(it.rtt.near?.p50_ms) }),
      sortable("resent", { title: "Resent", style: "number", cell: (it) => percent(resent(it)) }),
      sortable("dropped", { title: "Dropped", style: "number", cell: (it) => percent(dropped(it.directions)) }),
      {
        title: "Last 24 hours",
        cell: (it) => h("div", { "data-pool": it.name }, lastDay(it, days.get(it.name)?.usage)),
      },
    ]);
    const showMore = () => {
      most += ROWS_AT_ONCE;
      page.follow();
    };
    const remark = small(
      "The load is what a pool is offered, of its rate. Round trips are the medians on the near side. Rows move only when you sort.",
    );
    return [h("div.tree", null, drawn), rows.length > most && button("Show more", showMore), remark];
  }

  return () => {
    const pools = tree.data?.pools ?? [];
    const isNested = pools.some(parentOf);
    const all = button("Unfold all", () => unfold(new Set(pools.map((it) => it.name))));
    return [
      heading("Network", isNested && all, isNested && button("Fold all", () => unfold(new Set()))),
      h("section.card.stack", null, when(tree, draw)),
    ];
  };
}

/** @param {Branch} pool */
const parentOf = (pool) => pool.directions[0]?.parent ?? null;

/** @param {Element} element */
function isInView(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom >= 0 && top <= innerHeight;
}

/** @param {Branch[]} pools Each comes ahead of those below it. */
function firstUnfolded(pools) {
  /** @type {Set<string>} */
  const names = new Set();
  for (const pool of pools.toReversed()) {
    const parent = parentOf(pool);
    if (parent !== null && (pools.length <= SHOWN_WHOLE || fullness(pool) >= FULL || names.has(pool.name)))
      names.add(parent);
  }
  return names;
}

/**
 * @param {Branch[]} pools
 * @param {Map<string, number>} places
 * @param {Set<string>} unfolded
 */
function flatten(pools, places, unfolded) {
  const sorted = pools.toSorted((a, b) => (places.get(a.name) ?? 0) - (places.get(b.name) ?? 0));
  const children = Map.groupBy(sorted, parentOf);
  /** @type {(parent: string | null, depth: number) => Row[]} */
  const below = (parent, depth) =>
    (children.get(parent) ?? []).flatMap((pool) => [
      { ...pool, depth, below: children.get(pool.name)?.length ?? 0 },
      ...(unfolded.has(pool.name) ? below(pool.name, depth + 1) : []),
    ]);
  return below(null, 0);
}

/**
 * The fuller direction of each five minutes, as a share of the present rate.
 * @param {Branch} pool
 * @param {Usage | Error | undefined} usage
 * @returns {Child}
 */
function lastDay(pool, usage) {
  const blank = h("div.spark");
  if (!usage || usage instanceof Error) return [blank, small(usage ? "cannot be read" : "loading…")];
  const limits = new Map(pool.directions.map((it) => [it.direction, limitOf(it)]));
  const hasLimit = [...limits.values()].some(Boolean);
  const points = pointsOf(usage, (period, seconds) => {
    const shares = period.directions.map(({ direction, passed }) => {
      const limit = limits.get(direction);
      const rate = (limit?.unit === "pps" ? passed.packets : passed.bytes * 8) / seconds;
      return hasLimit ? rate / (limit?.perSecond ?? Infinity) : rate;
    });
    return Math.max(...shares);
  });
  const [peak] = points.toSorted((a, b) => b.value - a.value);
  if (!peak) return [blank, small("no traffic")];
  const words = `peak ${hasLimit ? percent(peak.value) : bitRate(peak.value)} at ${clock(peak.from)}`;
  return [sparkline(points, spanOf(usage), hasLimit ? 1 : peak.value), small(words)];
}
