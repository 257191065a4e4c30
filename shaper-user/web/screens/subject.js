// Why is this subscriber, rule, container or pool slow?

import { h } from "../dom.js";
import { actions } from "../edits.js";
import {
  capital,
  duration,
  flowing,
  grouped,
  milliseconds,
  moment,
  nameOf,
  pairs,
  percent,
  scaled,
  way,
} from "../format.js";
import { QUICKLY } from "../page.js";
import {
  badge,
  button,
  card,
  choice,
  dropped,
  empty,
  link,
  load,
  meter,
  notice,
  poolTable,
  prose,
  SHARE,
  small,
  table,
  when,
} from "../widgets.js";
import { changeTable } from "./changes.js";
import { pastRoundTrips, pastTraffic, RANGES, Trace } from "./history.js";

/** @import { Feed, Page } from "../page.js" */

const ROWS = 8;
const MOST_ADDRESSES = 6;

/** @param {Page} page */
export function subject(page) {
  const [name, trace] = [page.get("name"), new Trace()];
  if (!name) return () => empty("Search for a subscriber, a rule or a pool.");
  page.title = name;
  /** @type {Feed<Subject>} */
  const now = page.feed("show", () => ({ name, top: ROWS, brief: true }), {
    // All below a pool take longer to read.
    every: name.startsWith("pool:") ? 2 : 1,
    first: QUICKLY,
    took(it) {
      page.title = it.circuit ?? it.name;
      const drops = it.directions.reduce((sum, side) => sum + side.dropping.bytes * 8, 0);
      /** @type {Parameters<Trace["add"]>[0]} */
      const rates = it.directions.map((side, place) => [way(side), place ? "dashed" : "solid", side.passing.bytes * 8]);
      trace.add([...rates, ["Dropped", "dotted", drops]], page.period);
    },
  });
  // A look at the flows copies packets, so it is taken only on request.
  /** @type {Feed<Subject>} */
  const flows = page.feed("show", () => now.data && { name, top: ROWS });
  /** @type {Feed<Usage>} */
  const past = page.feed("usage", () => now.data && { name: nameOf(now.data), since: page.get("range") }, {
    every: 30,
  });
  /** @type {Feed<Changes>} */
  const changes = page.feed("changes", () => now.data && { text: `\`${now.data.name}\``, top: 5 });
  const lookAgain = () => {
    flows.data = undefined;
    flows.refresh();
    page.follow();
  };

  return () =>
    when(now, (it) => [
      h("div.row.spread", null, title(it), h("div.row", null, actions(page, it))),
      answer(it),
      h(
        "div.stack",
        { hidden: !it.warnings.length },
        it.warnings.map((warning) => notice("warn", prose(capital(warning)))),
      ),
      h(
        "div.columns",
        null,
        card("Now", [present(it), trace.draw(page)]),
        h(
          "div.stack",
          null,
          card(it.kind === "subscriber" ? "Plan" : "Settings", plan(it, page.app.status)),
          it.path.length > 0 && card("Path up the tree", poolTable(it.path)),
        ),
      ),
      h(
        "div.columns",
        null,
        card("Round trips and resends", tcp(it)),
        h(
          "div.stack",
          null,
          it.quotas.length > 0 && card("Quota", quotas(it)),
          it.child_count > 0 && card("Below it", below(it)),
          it.kind === "pool" && (it.busiest.length > 0 || !it.child_count) && card("Busiest members", members(it)),
          // Of a pool, the daemon lists only the flows of rules.
          (it.kind !== "pool" || Boolean(flows.data?.flows.length)) &&
            card("Heaviest flows", when(flows, heaviest), button("Look again", lookAgain, "small")),
        ),
      ),
      card(
        "History",
        when(past, (usage) =>
          h("div.columns", null, pastTraffic(page, usage, it.directions), pastRoundTrips(page, usage)),
        ),
        choice(page, "range", "Time span", RANGES),
      ),
      Boolean(changes.data?.changes.length || changes.error) && card("Latest changes", when(changes, changeTable)),
    ]);
}

/** @param {Subject} subject */
function title({ name, circuit, kind, container, addresses, plan }) {
  const more = addresses.length > MOST_ADDRESSES && `and ${addresses.length - MOST_ADDRESSES} more`;
  const details = [circuit && name, ...addresses.slice(0, MOST_ADDRESSES), more].filter(Boolean);
  const badges = [
    badge(container ? "container" : kind),
    plan.suspended === true && badge("suspended", "bad"),
    plan.observe === true && badge("only observed", "warn"),
  ];
  return h(
    "div",
    null,
    h("div.row", null, h("h1", null, h("bdi", null, circuit ?? name)), badges),
    h("p.faint", null, details.join(" · ")),
  );
}

/** @param {Subject} subject */
function answer({ answer, held_by, seconds }) {
  const tone = held_by ? (held_by.level === "own_rate" ? "" : "warn") : "good";
  return notice(
    tone,
    h("span.answer", null, prose(answer)),
    seconds < 0.9 && h("span.faint", null, " This is a first glance."),
  );
}

/** @param {Subject} subject */
function present({ directions, plan, kind, container }) {
  const hasOneBucket = kind !== "rule" || container || String(plan.per) === "all";
  const why = (/** @type {Subject["directions"][0]} */ side) =>
    Object.keys(side.reasons).join(", ").replaceAll("_", " ");
  const each = (/** @type {Limited} */ side) => [
    flowing(side.passing),
    side.rate && small(`the limit is ${side.rate} for each bucket`),
  ];
  return table(directions, [
    { title: "Direction", cell: way },
    { title: "Passing", cell: hasOneBucket ? load : each },
    {
      title: "Dropped",
      style: "number",
      cell: (it) => [percent(dropped([it])), why(it) && h("span.faint", null, ` ${why(it)}`)],
    },
  ]);
}

/**
 * @param {Subject} subject
 * @param {Status | undefined} status
 */
function plan(subject, status) {
  const fields = subject.plan.plan ? { plan: subject.plan.plan, ...subject.plan } : subject.plan;
  const rows = Object.entries(fields).map(([key, value]) => {
    const isPool = key === "pool" || key === "parent";
    const shown = isPool
      ? link({ name: String(value), kind: "pool" })
      : ({ true: "yes", false: "no" }[String(value)] ?? [value].flat().join(", "));
    return [h("dt", null, capital(key.replaceAll("_", " "))), h("dd", null, shown)];
  });
  const names = [nameOf(subject), `plan:${subject.plan.plan}`];
  const ending = (status?.temporary ?? []).filter((it) => names.includes(it.rule));
  const notes = ending.map((it) =>
    notice("", `${capital(pairs(it.fields) || "this rule")}: ends in ${duration(it.seconds_left)}.`),
  );
  return [h("dl", null, rows), notes];
}

/** @param {Subject} subject */
function quotas({ quotas }) {
  return quotas.map(({ key, unit, used, allowance, remaining, resets_at }) => {
    const amount = (/** @type {number} */ value) =>
      unit === "bytes" ? scaled(value, "B") : `${grouped(value)} packets`;
    const remark = [pairs(key), resets_at && `starts afresh on ${moment(resets_at)}`].filter(Boolean).join(", ");
    return h(
      "div",
      null,
      meter(used / allowance, `${amount(used)} of ${amount(allowance)}`, remaining ? undefined : "Spent"),
      small(capital(remark)),
    );
  });
}

/** @param {Subject} pool */
function below({ children, child_count }) {
  return [
    poolTable(children),
    child_count > children.length && small(`These are the busiest of ${grouped(child_count)}.`),
  ];
}

/** @param {Subject} pool */
function members({ busiest }) {
  if (!busiest.length) return empty("No member has traffic now.");
  return table(busiest, [
    { title: "Name", cell: link },
    { title: "Direction", cell: way },
    { title: "Passing", style: "number", cell: (it) => flowing(it.passing) },
    { title: "Dropped", style: "number", cell: (it) => percent(dropped([it])) },
  ]);
}

/** @param {Subject} subject */
function tcp({ kind, rtt, retransmits }) {
  const names = kind === "subscriber" ? ["Near: their own side", "Far: the internet"] : ["Near side", "Far side"];
  const ends = [rtt.near, rtt.far].flatMap((it, place) => (it ? [{ ...it, name: names[place] }] : []));
  const ways = Object.entries(retransmits ?? {}).flatMap(([direction, it]) => (it ? [{ ...it, direction }] : []));
  if (!ends.length && !ways.length) return empty("No TCP was measured lately.");
  return [
    ends.length > 0 &&
      table(ends, [
        { title: "Round trip", cell: (it) => it.name },
        { title: "Median", style: "number", cell: (it) => milliseconds(it.p50_ms) },
        { title: "95th percentile", style: "number", cell: (it) => milliseconds(it.p95_ms) },
      ]),
    ways.length > 0 &&
      table(ways, [
        { title: "Resent", cell: way },
        { title: "In all", style: "number", cell: (it) => percent(it.share) },
        { title: "By shaper", style: "number", cell: (it) => percent(it.by_shaper) },
        { title: "Lost near", style: "number", cell: (it) => percent(it.lost_near) },
        { title: "Lost far", style: "number", cell: (it) => percent(it.lost_far) },
      ]),
  ];
}

/**
 * @param {Subject} subject
 * @returns {Child}
 */
function heaviest({ flows, sampled_flows, warnings }) {
  /** @type {import("../widgets.js").Column<{ direction: string, key: Fields }>[]} */
  const columns = [
    { title: "Direction", cell: way },
    { title: "Flow", style: "wide", cell: (it) => flow(it.key) },
  ];
  if (sampled_flows.length) return table(sampled_flows, [...columns, SHARE]);
  if (!flows.length) return empty(prose(capital(warnings.find((it) => it.includes("flows")) ?? "no flows were seen.")));
  return table(flows, [
    ...columns,
    { title: "Passed", style: "number", cell: (it) => scaled(it.passed.bytes, "B") },
    { title: "Dropped", style: "number", cell: (it) => scaled(it.dropped.bytes, "B") },
  ]);
}

/** @param {Fields} key */
function flow(key) {
  const { src, dst, sport, dport, proto, ...rest } = key;
  if (!src || !dst) return pairs(key);
  /** @type {(address: unknown, port: unknown) => unknown} */
  const end = (address, port) =>
    port ? `${String(address).includes(":") ? `[${address}]` : address}:${port}` : address;
  return `${proto ?? ""} ${end(src, sport)} → ${end(dst, dport)} ${pairs(rest)}`;
}
