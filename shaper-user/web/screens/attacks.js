// What happened last night?

import { download } from "../api.js";
import { axis, place } from "../chart.js";
import { toast } from "../dialog.js";
import { h } from "../dom.js";
import { ban } from "../edits.js";
import { bitRate, DAY, duration, grouped, moment, NONE, percent, scaled } from "../format.js";
import {
  badge,
  button,
  card,
  choice,
  empty,
  failure,
  heading,
  link,
  notice,
  prose,
  SHARE,
  small,
  table,
  tiles,
  when,
} from "../widgets.js";
import { bans } from "./bans.js";

/** @import { Feed, Page } from "../page.js" */

const MOST = 500;
const SPANS = { "": "Day", "7d": "Week", "30d": "Month", "90d": "90 days" };

/** @param {Page} page */
export function attacks(page) {
  /** @type {Feed<Attacks>} */
  const feed = page.feed("attacks", () => ({ last: MOST }), { every: 2 });
  const drawBans = bans(page);

  /** @param {Attacks} all */
  function draw({ attacks, more }) {
    const until = Date.now();
    const span = { since: until - (Number.parseInt(page.get("range"), 10) || 1) * DAY, until };
    const shown = attacks.filter((it) => it.active || Date.parse(it.ended_at) >= span.since);
    if (!shown.length) {
      const hint = attacks[0]
        ? `The last one was on ${moment(attacks[0].started_at)}.`
        : "Only a pool with `defend` looks for them.";
      return empty(prose(`No attack in this time. ${hint}`));
    }
    const isCut = more > 0 && shown.length === attacks.length;
    return [
      timeline(shown, span),
      attackTable(shown),
      isCut && small(prose(`These are the last ${MOST}. \`shaper attacks --last N\` lists older ones.`)),
    ];
  }

  return () => [
    heading("Attacks and bans"),
    card("Attacks", when(feed, draw), choice(page, "range", "Time span", SPANS)),
    drawBans(),
  ];
}

/**
 * @param {Attack[]} attacks
 * @param {import("../chart.js").Span} span
 */
function timeline(attacks, span) {
  const top = Math.max(...attacks.map((it) => it.peak_packets_per_second), 1);
  const bars = attacks.map((it) => {
    const [start, end] = [place(Date.parse(it.started_at), span), place(Date.parse(it.ended_at), span)];
    const style = `--at: ${start}%; --width: ${end - start}%; --height: ${(it.peak_packets_per_second / top) * 100}%`;
    const title = `${moment(it.started_at)}: ${scaled(it.peak_packets_per_second, "pps")}`;
    // The table below has the same links.
    return h("a.bar", { href: `/attacks/${it.id}`, style, title, tabindex: -1 });
  });
  const level = h("div.level", { style: "--at: 100%" }, h("span", null, scaled(top, "pps")));
  return h("figure", { "aria-hidden": "true" }, h("div.plot.timeline", null, level, bars), axis(span));
}

/** @param {Attack[]} attacks */
export function attackTable(attacks) {
  return table(attacks, [
    { title: "Began", style: "whole", cell: (it) => h("a", { href: `/attacks/${it.id}` }, moment(it.started_at)) },
    {
      title: "Lasted",
      style: "whole",
      cell: (it) => [duration(it.seconds), " ", it.active && badge("going on", "bad")],
    },
    { title: "Victim", cell: (it) => it.victims[0]?.address ?? NONE },
    { title: "Signature", style: "wide", cell: (it) => it.signature },
    { title: "Peak", style: "number", cell: (it) => scaled(it.peak_packets_per_second, "pps") },
    { title: "Clients lost", style: "number", cell: clientsLost },
  ]);
}

/** @param {Attack} attack */
const clientsLost = ({ clients: { lost, offered } }) =>
  offered.packets ? percent(lost.packets / offered.packets) : NONE;

/** @param {Page} page */
export function attack(page) {
  const id = location.pathname.split("/")[2];
  page.title = `Attack ${id}`;
  /** @type {Feed<Attack>} */
  const feed = page.feed(`attacks/${id}`, () => ({}), { every: 2 });
  const save = () =>
    download(`/v1/attacks/${id}/pcap`, `attack-${id}.pcap`).catch((error) => toast("bad", failure(error)));

  /** @param {Attack} it */
  const draw = (it) => [
    notice(
      it.active ? "bad" : "",
      h("b", null, it.active ? "It is going on." : "It is over."),
      " It flooded pool ",
      link({ name: it.pool, kind: "pool" }),
      ` from ${moment(it.started_at)}: ${it.signature}.`,
    ),
    tiles([
      ["Lasted", duration(it.seconds)],
      ["Peak", scaled(it.peak_packets_per_second, "pps"), bitRate(it.peak_bytes_per_second * 8)],
      it.observe
        ? ["Would have been dropped", grouped(it.would_drop.packets), "packets"]
        : ["Dropped", grouped(it.dropped.packets), "packets"],
      ["Clients lost", clientsLost(it), `of ${grouped(it.clients.offered.packets)} proven packets`],
    ]),
    card("Signatures", signatures(it.signatures)),
    h("div.columns", null, card("Victims", parties(it.victims)), card("Sources", sources(page, it))),
  ];
  return () => [heading(page.title, feed.data && button("Download the sample", save)), when(feed, draw)];
}

/** @param {Signature[]} all */
function signatures(all) {
  if (!all.length) return empty("Its packets had nothing in common.");
  /** @type {(address: string | null, port: number | null) => string} */
  const end = (address, port) => `${address ?? "any address"}${port === null ? "" : `, port ${port}`}`;
  return table(all, [
    { title: "Protocol", cell: (it) => [it.proto ?? "any", it.tcp_syn && " SYN", it.fragment && ", fragments"] },
    { title: "From", style: "whole", cell: (it) => end(it.src, it.sport) },
    { title: "To", style: "whole", cell: (it) => end(it.dst, it.dport) },
    { title: "Size", style: "whole", cell: (it) => `${[...new Set(it.size)].join(" to ")} B` },
    { title: "Sources", style: "whole", cell: (it) => (it.sources_repeat ? "repeat" : "ever new") },
    SHARE,
  ]);
}

/**
 * @param {Party[]} all
 * @param {import("../widgets.js").Column<Party> | false} action
 */
function parties(all, action = false) {
  return all.length
    ? table(all, [{ title: "Address", cell: (it) => it.address }, SHARE, action])
    : empty("None stands out.");
}

/**
 * @param {Page} page
 * @param {Attack} attack
 */
function sources(page, { sources, signatures }) {
  const cell = (/** @type {Party} */ it) => button("Ban", () => ban(page, it.address), "small");
  const seemsForged = signatures.some((it) => !it.sources_repeat);
  return [
    parties(sources, page.may("support") && { title: h("span.unseen", null, "Action"), style: "number", cell }),
    seemsForged && small("Sources that are ever new are mostly forged. A ban would hit their real owners."),
  ];
}
