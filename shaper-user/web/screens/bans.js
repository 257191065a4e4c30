// Who is banned, and why?

import { h } from "../dom.js";
import { ban, unban } from "../edits.js";
import { counted, duration, grouped, moment, NONE } from "../format.js";
import { button, card, empty, filter, small, table, when } from "../widgets.js";

/** @import { Feed, Page } from "../page.js" */

const ROWS = 50;

/** @param {Page} page */
export function bans(page) {
  // A million bans take seconds to rank, so this is not read again by itself.
  /** @type {Feed<Bans>} */
  const feed = page.feed("bans", () => ({ address: page.get("ban"), top: ROWS }));

  /** @param {Bans} all */
  function draw({ bans, ban_count }) {
    if (!bans.length) return empty(page.get("ban") ? `${page.get("ban")} is not banned.` : "Nobody is banned.");
    const lift = (/** @type {Ban} */ it) => button("Unban", () => unban(page, it.address), "small");
    const drawn = table(bans, [
      { title: "Address", cell: (it) => it.address },
      { title: "Reason", cell: (it) => h("bdi", null, it.reason || NONE) },
      { title: "Since", style: "whole", cell: (it) => moment(it.since) },
      {
        title: "Ends in",
        style: "whole",
        cell: (it) => (it.seconds_left === null ? "never" : duration(it.seconds_left)),
      },
      { title: "Packets dropped", style: "number", cell: (it) => grouped(it.dropped.packets) },
      page.may("support") && { title: h("span.unseen", null, "Action"), style: "number", cell: lift },
    ]);
    return [drawn, ban_count > bans.length && small(`Of ${counted(ban_count, "ban")}, these have dropped most.`)];
  }

  return () => {
    const add = page.may("support") && button("Ban an address", () => ban(page, page.get("ban")));
    return card("Bans", when(feed, draw), h("div.row", null, filter(page, "ban", "Address or prefix"), add));
  };
}
