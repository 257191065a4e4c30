// The changes that the page offers, and the export of a month.

import { asError, ask, download, url } from "./api.js";
import { form, propose, toast } from "./dialog.js";
import { bitRate, isOutbound, limitOf, nameOf, way } from "./format.js";
import { button, failure, list, prose } from "./widgets.js";

/** @import { Field, Values } from "./dialog.js" */
/** @import { Page } from "./page.js" */

const MONTHS_KEPT = 13;
/** @type {[string, string][]} */
const TIMES = [
  ["15min", "15 minutes"],
  ["1h", "1 hour"],
  ["4h", "4 hours"],
  ["1d", "1 day"],
  ["7d", "7 days"],
  ["30d", "30 days"],
  ["", "Until somebody changes it"],
];

/**
 * @param {string} value
 * @returns {Field}
 */
const lasting = (value) => ({ name: "for", label: "For how long", value, options: TIMES });

/**
 * The buttons of all that this role may do to a subject.
 * @param {Page} page
 * @param {Subject} subject
 */
export function actions(page, subject) {
  const isSubscriber = subject.kind === "subscriber";
  const mayChange = page.may(isSubscriber ? "support" : "admin") && !subject.container;
  const isSuspended = subject.plan.suspended === true;
  const hasRates = subject.directions.some((it) => it.rate);
  return [
    mayChange && hasRates && button("Boost", () => changeRates(page, subject, true)),
    mayChange && button(isSubscriber ? "Change plan" : "Change rate", () => changeRates(page, subject, false)),
    mayChange && subject.quotas.length > 0 && button("Grant quota", () => grant(page, subject)),
    mayChange && isSubscriber && button(isSuspended ? "Resume" : "Suspend", () => suspend(page, subject, !isSuspended)),
    button("Export a month", () => exportMonth(nameOf(subject))),
  ];
}

/**
 * @param {Subject} subject
 * @param {Fields} fields
 * @param {Values} values
 */
function patch(subject, fields, values) {
  return {
    method: "PATCH",
    path: `rules/${encodeURIComponent(nameOf(subject))}`,
    query: { for: values.for },
    body: fields,
  };
}

/**
 * @param {Page} page
 * @param {Subject} subject
 * @param {boolean} isBoost It starts from twice the rates, for an hour.
 */
async function changeRates(page, subject, isBoost) {
  /** @type {Field[]} */
  const fields = subject.directions.map((side) => {
    const isOut = isOutbound(side.direction);
    // A rule takes `download` and `upload` for ingress and egress. They would give a pool other sides.
    const isPlainPool = subject.kind === "pool" && side.direction.endsWith("gress");
    const name = (isPlainPool ? ["rate", "egress_rate"] : ["download", "upload"])[Number(isOut)] ?? "";
    // The rate in force may be that of a burst, or of a spent quota.
    const { [name]: own, egress_rate, rate: both } = subject.plan;
    const rate = String(own ?? (isOut ? egress_rate : undefined) ?? both ?? side.rate ?? "");
    const limit = limitOf({ rate });
    const doubled = isBoost && limit?.unit === "bit/s" ? bitRate(2 * limit.perSecond) : "";
    const hint = `Now ${rate || "with no rate"}. Write one like 50mbit, or leave it empty to keep it.`;
    return { name, label: way(side), value: doubled, hint };
  });
  if (subject.kind === "subscriber" && !isBoost) {
    /** @type {{ plans: Record<string, Fields> } | Error} */
    const answer = await /** @type {Promise<{ plans: Record<string, Fields> }>} */ (ask("/v1/plans")).catch(asError);
    if (answer instanceof Error) return toast("bad", failure(answer));
    /** @type {[string, string][]} */
    const plans = Object.entries(answer.plans).map(([name, { download, upload }]) => [
      name,
      download && upload ? `${name}: ${download} down, ${upload} up` : name,
    ]);
    if (plans.length)
      fields.unshift({
        name: "plan",
        label: "Plan",
        options: [["", `Keep ${subject.plan.plan ?? "it as it is"}`], ...plans],
      });
  }
  const title = `${isBoost ? "Boost" : "Change"} ${subject.circuit ?? subject.name}`;
  propose(page, title, [...fields, lasting(isBoost ? "1h" : "")], (values) => {
    const given = Object.fromEntries(Object.entries(values).filter(([key, value]) => key !== "for" && value));
    // Egress falls back on `rate`, and an empty field keeps what there is.
    const egress = subject.directions.find((it) => it.direction === "egress")?.rate;
    if (given.rate && egress) given.egress_rate ??= egress;
    return patch(subject, given, values);
  });
}

/**
 * @param {Page} page
 * @param {Subject} subject
 * @param {boolean} suspended
 */
function suspend(page, subject, suspended) {
  const title = `${suspended ? "Suspend" : "Resume"} ${subject.circuit ?? subject.name}`;
  propose(page, title, [lasting("")], (values) => patch(subject, { suspended }, values));
}

/**
 * @param {Page} page
 * @param {Subject} subject
 */
function grant(page, subject) {
  const [{ key = {}, unit = "bytes" } = {}] = subject.quotas;
  const hint = `Such as ${unit === "bytes" ? "10GB" : "1000 packets"}. It lasts until the period ends.`;
  /** @type {Field[]} */
  const fields = [{ name: "amount", label: "How much more", hint, required: true }];
  const parts = Object.entries(key).map(([name, value]) => `${name}=${value}`);
  if (parts.length) fields.unshift({ name: "key", label: "For whom", value: parts.join(","), required: true });
  propose(page, `Grant quota to ${subject.circuit ?? subject.name}`, fields, (values) => ({
    method: "POST",
    path: "quotas/grant",
    query: { rule: subject.name, ...values },
  }));
}

/** @param {Page} page */
export function ban(page, address = "") {
  const fields = [
    { name: "addresses", label: "Addresses or prefixes", value: address, required: true },
    { name: "reason", label: "Reason" },
    lasting("1d"),
  ];
  propose(page, "Ban", fields, ({ addresses = "", reason, for: lasts }) => ({
    method: "POST",
    path: "bans",
    body: { addresses: addresses.split(/[\s,;]+/).filter(Boolean), reason, for: lasts || null },
  }));
}

/**
 * @param {Page} page
 * @param {string} address
 */
export function unban(page, address) {
  propose(page, `Unban ${address}`, [], () => ({ method: "POST", path: "bans/lift", body: { addresses: [address] } }));
}

/** @param {string} [name] With none, the file has everybody. */
export function exportMonth(name) {
  const now = new Date();
  /** @type {[string, string][]} */
  const options = Array.from({ length: MONTHS_KEPT }, (_, ago) => {
    const month = new Date(Date.UTC(now.getFullYear(), now.getMonth() - ago));
    const words = month.toLocaleDateString("en", { year: "numeric", month: "long", timeZone: "UTC" });
    return [month.toISOString().slice(0, 7), ago ? words : `${words}, so far`];
  });
  const hint =
    "A CSV file with the bytes and the 95th percentile of each direction. Months go by the daemon's time zone.";
  form(
    `Export a month of ${name ?? "everybody"}`,
    [{ name: "month", label: "Month", options, hint }],
    "Download",
    async ({ month }) => {
      const warnings = await download(url("/v1/usage.csv", { name, month }), `${name ?? "usage"}-${month}.csv`);
      if (warnings.length) toast("warn", "The file is saved, but:", list(warnings.map(prose)));
      return undefined;
    },
  );
}
