// Is all well?

import { h } from "../dom.js";
import { exportMonth } from "../edits.js";
import { bitRate, capital, counted, duration, grouped, milliseconds, nameOf, percent } from "../format.js";
import { QUICKLY } from "../page.js";
import {
  button,
  card,
  empty,
  FULL,
  fullness,
  heading,
  link,
  list,
  notice,
  poolTable,
  prose,
  rollbackWarning,
  table,
  tiles,
  when,
} from "../widgets.js";
import { attackTable } from "./attacks.js";
import { pastTraffic, Trace } from "./history.js";

/** @import { Feed, Page } from "../page.js" */

const ROWS = 6;

/** @param {Page} page */
export function overview(page) {
  const trace = new Trace();
  /** @type {Feed<Top>} */
  const top = page.feed("top", () => ({ brief: true }), {
    every: 1,
    first: QUICKLY,
    took: ({ bit_rates: [passing, dropping] }) =>
      trace.add(
        [
          ["Passing", "solid", passing],
          ["Dropped", "dotted", dropping],
        ],
        page.period,
      ),
  });
  /** @type {Feed<Tree>} */
  const tree = page.feed("tree", () => ({ top: 0 }), { every: 1, first: QUICKLY });
  /** @type {Feed<Attacks>} */
  const attacks = page.feed("attacks", () => ({ last: 3 }), { every: 3 });

  /** What has most of the traffic stands for all. It is picked once. @type {{ name: string, kind: Kind, sides: Way[] } | undefined} */
  let whole;
  /** @type {Feed<Usage>} */
  const day = page.feed(
    "usage",
    () => {
      const [pool, rule] = [tree.data?.pools[0], top.data?.rules[0]];
      if (pool) whole ??= { name: pool.name, kind: "pool", sides: pool.directions };
      else if (tree.data && rule) whole ??= { name: rule.stats.name, kind: "rule", sides: [] };
      return whole && { name: nameOf(whole) };
    },
    { every: 30 },
  );

  return () => {
    const { status } = page.app;
    const pools = (tree.data?.pools ?? []).toSorted((a, b) => fullness(b) - fullness(a));
    const isBare = top.data?.rules.length === 0 && !pools.length;
    return [
      heading(
        "Overview",
        button("Export a month", () => exportMonth()),
      ),
      status ? verdict(status, pools) : null,
      when(top, (it) => figures(it, status)),
      h(
        "div.columns",
        null,
        card(
          "Live traffic",
          when(top, () => trace.draw(page)),
        ),
        card(
          ["Last 24 hours", whole && " of ", whole && link(whole)],
          isBare ? empty("The policy has no rules yet.") : when(day, (it) => pastTraffic(page, it, whole?.sides ?? [])),
        ),
      ),
      h(
        "div.columns",
        null,
        pools.length > 0 &&
          card("Fullest pools", poolTable(pools.slice(0, ROWS)), h("a", { href: "/network" }, "All pools")),
        card("Busiest now", when(top, busiest), h("a", { href: "/worst" }, "Who is worst off")),
      ),
      Boolean(attacks.data?.attacks.length) &&
        card(
          "Latest attacks",
          when(attacks, (it) => attackTable(it.attacks)),
          h("a", { href: "/attacks" }, "All attacks"),
        ),
    ];
  };
}

/**
 * @param {Status} status
 * @param {Branch[]} pools The fullest first.
 */
function verdict(status, pools) {
  const failed = status.interfaces.filter((it) => it.error);
  const flooded = new Set(status.attacks.map((it) => it.pool));
  const full = pools.filter((it) => fullness(it) >= FULL && !flooded.has(it.name));
  const left = status.confirm_within_seconds;
  /** @type {Child[]} */
  const items = [
    ...status.attacks.map((it) => [
      h("a", { href: `/attacks/${it.id}` }, "An attack"),
      prose(` has flooded pool \`${it.pool}\` for ${duration(it.seconds)}.`),
    ]),
    ...failed.map((it) => prose(`Failed: \`${it.name}\` is not limited as it should be: ${it.error}`)),
    ...status.warnings.map((it) => prose(`${capital(it.level)}: ${it.message}`)),
    ...status.waiting_for.map((it) => prose(`No interface matches \`${it}\` yet.`)),
    ...(left === null ? [] : [rollbackWarning(left)]),
  ];
  const isBad = flooded.size > 0 || failed.length > 0 || status.warnings.some((it) => it.level !== "warning");
  const names = full.slice(0, 3).map((it, place) => [place ? ", " : "", link({ name: it.name, kind: "pool" })]);
  // A link that is full and shared fairly is no fault.
  const remark = full.length > 0 && [
    full.length > 1 ? ` ${full.length} pools are full: ` : " One pool is full: ",
    names,
    full.length > 3 ? ", …" : ".",
  ];
  const where =
    status.interfaces.length > 3
      ? counted(status.interfaces.length, "interface")
      : status.interfaces.map((it) => it.name).join(", ");
  if (!items.length)
    return notice("good", h("b", null, "All is well."), where && ` shaper is at work on ${where}.`, remark);
  const title = `${counted(items.length, "thing")} ${items.length > 1 ? "need" : "needs"} a look.`;
  return notice(isBad ? "bad" : "warn", h("b", null, title), list(items.slice(0, 20)), remark);
}

/**
 * @param {Top} top
 * @param {Status | undefined} status
 */
function figures({ bit_rates: [passing, dropping] }, status) {
  /** @type {[string, Child, Child?][]} */
  const all = [
    ["Passing", bitRate(passing), "in both directions"],
    ["Dropped", bitRate(dropping), `${percent(dropping && dropping / (passing + dropping))} of all traffic`],
  ];
  if (!status) return tiles(all);
  const { subscribers, bans, temporary, uptime_seconds, version } = status;
  if (subscribers) all.push(["Subscribers", grouped(subscribers), `${counted(temporary.length, "change")} for a time`]);
  all.push(["Bans", grouped(bans.manual + bans.automatic), `${grouped(bans.automatic)} made by rules`]);
  all.push(["Running for", duration(uptime_seconds), `version ${version}`]);
  return tiles(all);
}

/** @param {Top} top */
function busiest({ rules }) {
  const busy = rules.filter(({ bit_rates: [passing, dropping] }) => passing + dropping > 0).slice(0, ROWS);
  if (!busy.length) return empty("No rule or subscriber has traffic now.");
  return table(busy, [
    { title: "Name", cell: (it) => link(it.stats) },
    { title: "Passing", style: "number", cell: (it) => bitRate(it.bit_rates[0]) },
    { title: "Dropped", style: "number", cell: (it) => bitRate(it.bit_rates[1]) },
    busy.some((it) => it.rtt.near) && {
      title: "Round trip",
      style: "number",
      cell: (it) => milliseconds(it.rtt.near?.p50_ms),
    },
  ]);
}
