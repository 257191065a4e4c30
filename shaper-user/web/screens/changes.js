// Who changed what, and what ends when?

import { h } from "../dom.js";
import { capital, duration, grouped, moment, pairs } from "../format.js";
import {
  button,
  card,
  empty,
  filter,
  heading,
  link,
  notice,
  prose,
  rollbackWarning,
  small,
  table,
  when,
} from "../widgets.js";

/** @import { Feed, Page } from "../page.js" */

const ROWS = 100;

/** @param {Page} page */
export function changes(page) {
  const top = () => Number(page.get("top")) || ROWS;
  /** @type {Feed<Changes>} */
  const log = page.feed("changes", () => ({ text: page.get("text"), top: top() }), { every: 2 });
  const older = () =>
    h(
      "p",
      null,
      button("Show older ones", () => page.set({ top: 2 * top() })),
    );
  return () => [
    heading("Changes"),
    card("What ends when", page.app.status ? endings(page.app.status) : empty("Loading…")),
    card(
      "Who changed what",
      when(log, (it) => [changeTable(it), it.has_more && older()]),
      filter(page, "text", "Name or author"),
    ),
  ];
}

/** @param {Status} status */
function endings({ temporary, confirm_within_seconds: left }) {
  const rows = temporary.toSorted((a, b) => a.seconds_left - b.seconds_left);
  const drawn = table(rows, [
    { title: "Whose", cell: ({ rule }) => (rule.startsWith("plan:") ? rule : link({ name: rule })) },
    { title: "Change", style: "wide", cell: (it) => pairs(it.fields) || "the whole rule" },
    {
      title: "Ends",
      style: "number",
      cell: (it) => `in ${duration(it.seconds_left)}, on ${moment(Date.now() + it.seconds_left * 1000)}`,
    },
  ]);
  return [
    left !== null && notice("warn", rollbackWarning(left)),
    rows.length ? drawn : empty("No change is set to end."),
  ];
}

/** @param {Changes} log */
export function changeTable({ changes }) {
  if (!changes.length) return empty("No such change is in the log.");
  /** @param {ChangeRecord} record */
  const what = ({ changes, count }) => [
    changes.map((it) => h("div", null, prose(capital(it)))),
    count > changes.length && small(`and ${grouped(count - changes.length)} more`),
  ];
  return table(changes, [
    { title: "When", style: "whole", cell: (it) => moment(it.time) },
    { title: "Who", cell: author },
    { title: "What", style: "wide", cell: what },
  ]);
}

/** @param {ChangeRecord} record */
function author({ token, user, cause }) {
  if (token !== null) return h("bdi.whole", null, token);
  if (user !== null) return [user ? `user ${user}` : "root", small("on the host")];
  return ["shaper", small(cause)];
}
