// Who is suffering? The figures stay live, but rows move only when asked to.

import { h } from "../dom.js";
import { grouped, milliseconds, NONE, percent, resent } from "../format.js";
import { QUICKLY } from "../page.js";
import { button, choice, empty, heading, link, small, table, when } from "../widgets.js";

/** @import { Feed, Page } from "../page.js" */

const ROWS = 50;
const MEASURES = { "": "Round trip", retransmits: "Resends", drops: "Drops" };
const SUBJECTS = { "": "Subscribers and rules", true: "Pools" };
const SPANS = { "": "Now", "1h": "Hour", "24h": "Day", "7d": "Week" };

/** @param {Page} page */
export function worst(page) {
  /** As they were ranked, with the latest figures of each. @type {Sufferer[]} */
  let rows = [];
  let rankedFor = "";

  /** @param {Worst} worst */
  function took({ accounts }) {
    const latest = new Map(accounts.map((it) => [it.name, it]));
    const isFresh = rankedFor !== location.search || !rows.length;
    rows = isFresh ? accounts.slice(0, ROWS) : rows.map((it) => latest.get(it.name) ?? it);
    rankedFor = location.search;
  }

  const query = () => ({ by: page.get("by"), pools: page.get("pools"), since: page.get("since"), top: 2 * ROWS });
  /** @type {Feed<Worst>} */
  const feed = page.feed("worst", query, {
    took,
    // The history takes long to rank, and changes slowly.
    get every() {
      return page.get("since") ? 30 : 2;
    },
    get first() {
      return page.get("since") ? undefined : QUICKLY;
    },
  });

  /** @param {Worst} worst */
  function draw({ accounts, more }) {
    if (!rows.length)
      return empty(
        page.get("by") === "drops" ? "Nothing was dropped." : "No TCP was measured, so nobody can be ranked.",
      );
    const ranked = accounts.slice(0, ROWS);
    const hasMoved = ranked.length !== rows.length || ranked.some((it, place) => it.name !== rows[place]?.name);
    const rankAgain = () => {
      rows = ranked;
      page.follow();
    };
    const names = new Set(accounts.map((it) => it.name));
    /** @type {(figure: (row: Sufferer) => string) => (row: Sufferer) => Child} */
    const live = (figure) => (row) =>
      names.has(row.name) ? figure(row) : h("s.faint", { title: "No longer among the worst" }, figure(row));
    /** @type {Record<string, import("../widgets.js").Column<Sufferer>>} */
    const { [page.get("by")]: ranking, ...figures } = {
      "": { title: "Near round trip", style: "number", cell: live((it) => milliseconds(it.rtt.near?.p50_ms)) },
      far: { title: "Far round trip", style: "number", cell: live((it) => milliseconds(it.rtt.far?.p50_ms)) },
      retransmits: { title: "Resent", style: "number", cell: live((it) => percent(resent(it))) },
      drops: { title: "Dropped", style: "number", cell: live((it) => percent(it.drops)) },
    };
    // A phone shows only the first two columns.
    const drawn = table(rows, [
      { title: "Name", cell: link },
      ranking ?? false,
      ...Object.values(figures),
      { title: "Pool", cell: (it) => (it.pool ? link({ name: it.pool, kind: "pool" }) : NONE) },
    ]);
    const others = accounts.length - ranked.length + more;
    const remark = h(
      "span.faint",
      null,
      hasMoved ? "The order has changed. Rows hold still until you ask." : "The worst is first.",
    );
    return [
      h("div.row.spread", null, remark, button("Rank again", rankAgain, "small")),
      h("div.steady", null, drawn),
      small(
        "Near is the subscriber's own side, such as Wi-Fi or a radio link. Far is the internet.",
        others > 0 && ` ${grouped(others)} more are better off.`,
      ),
    ];
  }

  return () => [
    heading("Worst first"),
    h(
      "section.card.stack",
      null,
      h(
        "div.row.spread",
        null,
        choice(page, "by", "Rank by", MEASURES),
        choice(page, "pools", "List", SUBJECTS),
        choice(page, "since", "Time span", SPANS),
      ),
      when(feed, draw),
    ),
  ];
}
