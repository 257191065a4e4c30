// The frame around the screens: navigation, the session, and whether the daemon is there.

import { asError, Gone, send } from "./api.js";
import { toast } from "./dialog.js";
import { byId, h, render } from "./dom.js";
import { capital, exactClock } from "./format.js";
import { Page } from "./page.js";
import { attack, attacks } from "./screens/attacks.js";
import { changes } from "./screens/changes.js";
import { network } from "./screens/network.js";
import { overview } from "./screens/overview.js";
import { subject } from "./screens/subject.js";
import { worst } from "./screens/worst.js";
import { searchBox } from "./search.js";
import { button, notice } from "./widgets.js";

/**
 * Each starts its feeds, and gives what draws it. `page.rs` has these paths too.
 * @type {{ path: RegExp, screen: (page: Page) => () => Child, tab?: [string, string] }[]}
 */
const SCREENS = [
  { path: /^\/$/, screen: overview, tab: ["/", "Overview"] },
  { path: /^\/network$/, screen: network, tab: ["/network", "Network"] },
  { path: /^\/worst$/, screen: worst, tab: ["/worst", "Worst first"] },
  { path: /^\/attacks$/, screen: attacks, tab: ["/attacks", "Attacks and bans"] },
  { path: /^\/changes$/, screen: changes, tab: ["/changes", "Changes"] },
  { path: /^\/attacks\/./, screen: attack },
  { path: /^\/show$/, screen: subject },
];
const PATIENCE_SECONDS = 5;

/** @type {Page["app"]} */
const app = { redraw };
const frame = new Page(app);
const search = searchBox(redraw, go);
let page = new Page(app);
/** @type {() => Child} */
let draw = () => null;
let isDrawDue = false;
let heardAt = Date.now();

const session = frame.feed("session", () => ({}), { took: (/** @type {Session} */ it) => (app.session = it) });
const status = frame.feed("status", () => ({ brief: true }), {
  every: 1,
  patience: PATIENCE_SECONDS,
  took(/** @type {Status} */ latest) {
    [app.status, heardAt] = [latest, Date.now()];
    if (document.body.classList.contains("gone")) page.refresh();
    if (session.error) session.refresh();
  },
});

/** Many calls in one task draw once. */
function redraw() {
  if (isDrawDue) return;
  isDrawDue = true;
  queueMicrotask(() => {
    isDrawDue = false;
    const isGone = status.error instanceof Gone;
    document.body.classList.toggle("gone", isGone);
    render(byId("header"), header());
    render(byId("banner"), status.error ? banner(status.error) : []);
    render(byId("main"), draw());
    document.title = `${isGone ? "No answer" : page.title} · shaper`;
  });
}

function header() {
  const tabs = SCREENS.flatMap(({ tab }) => (tab ? [tab] : [])).map(([href, label]) => {
    const isCurrent = location.pathname === href || location.pathname.startsWith(`${href}/`);
    return h("a", { href, "aria-current": isCurrent ? "page" : null }, label);
  });
  const brand = h(
    "a.brand",
    { href: "/" },
    h("img", { src: import.meta.resolve("./icon.svg"), alt: "", width: 24, height: 24 }),
    "shaper",
  );
  const who = app.session && h("span.who.faint", null, h("bdi", null, app.session.name), ` · ${app.session.role}`);
  return [
    brand,
    h("nav", { "aria-label": "Screens" }, tabs),
    search(),
    h("div.row", null, who, button("Log out", logOut)),
  ];
}

/** @param {Error} error */
function banner(error) {
  const rest = ` These figures are from ${exactClock(heardAt)}. This page keeps trying.`;
  return notice("bad", h("b", null, `${capital(error.message)}.`), rest);
}

async function logOut() {
  try {
    await send("/v1/session", { method: "DELETE" });
    location.assign("/");
  } catch (error) {
    toast("bad", `You are still logged in: ${asError(error).message}.`);
  }
}

function open() {
  page.close();
  page = new Page(app);
  document.querySelector("dialog")?.close();
  byId("main").replaceChildren();
  const { screen = overview, tab } = SCREENS.find((it) => it.path.test(location.pathname)) ?? {};
  page.title = tab?.[1] ?? "";
  draw = screen(page);
  page.follow();
}

/** @param {string} href */
function go(href) {
  history.pushState(null, "", href);
  open();
  scrollTo(0, 0);
  byId("main").focus({ preventScroll: true });
}

addEventListener("popstate", open);
document.addEventListener("changed", () => status.refresh());
document.addEventListener("click", (event) => {
  const href = /** @type {Element} */ (event.target).closest("a")?.getAttribute("href");
  const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
  if (!href || !isPlain || !/^[/#]/.test(href)) return;
  event.preventDefault();
  if (href === "#main") byId("main").focus();
  else go(href);
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || /** @type {Element} */ (event.target).closest("input, select, dialog")) return;
  event.preventDefault();
  byId("search").focus();
});
frame.follow();
open();
