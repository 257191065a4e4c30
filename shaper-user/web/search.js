// The search box, which answers as one types.

import { asError, ask, url } from "./api.js";
import { h } from "./dom.js";
import { grouped } from "./format.js";
import { badge, failure, small, urlOf } from "./widgets.js";

const MOST = 8;
const ADDRESS = /^(\d+(\.\d+){3}|[\da-f:]*::[\da-f:]*|[\da-f]+(:[\da-f]+){7})(\/\d+)?$/i;

/**
 * @param {() => void} redraw
 * @param {(href: string) => void} go
 */
export function searchBox(redraw, go) {
  let [text, selected, hasFocus] = ["", 0, false];
  /** @type {Matches | Error | undefined} */
  let found;
  let asking = new AbortController();
  let answered = Promise.resolve();

  /** @param {AbortSignal} signal */
  async function find(signal) {
    /** @type {Matches | Error | undefined} */
    const answer = text
      ? await /** @type {Promise<Matches>} */ (ask(url("/v1/search", { text, top: MOST }), { signal })).catch(asError)
      : undefined;
    if (signal.aborted) return;
    [found, selected] = [answer, 0];
    redraw();
  }

  /** @param {InputEvent} event */
  function oninput(event) {
    text = /** @type {HTMLInputElement} */ (event.target).value.trim();
    asking.abort();
    asking = new AbortController();
    answered = find(asking.signal);
  }

  /** @returns {{ href: string, content: Child }[]} */
  function options() {
    if (!found || found instanceof Error) return [];
    const matches = found.matches.map((it, place) => {
      // By an address, a rule shows that address's own flows and quota.
      const name = place === 0 && it.kind === "rule" && ADDRESS.test(text) ? text : it.name;
      return { href: urlOf(name, it.kind), content: describe(it) };
    });
    const bans = { href: url("/attacks", { ban: text }), content: `See whether ${text} is banned` };
    return ADDRESS.test(text) ? [...matches, bans] : matches;
  }

  function clear() {
    /** @type {HTMLInputElement} */ (document.getElementById("search")).value = "";
    asking.abort();
    [text, found] = ["", undefined];
    redraw();
  }

  /** @param {KeyboardEvent} event */
  async function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      event.preventDefault();
      selected = (selected + step + options().length) % options().length || 0;
      redraw();
    } else if (event.key === "Escape") {
      clear();
    } else if (event.key === "Enter") {
      // Or a quick typist would land on a match of the letters before.
      await answered;
      const option = options()[selected];
      if (!option) return;
      clear();
      go(option.href);
    }
  }

  /** @param {boolean} value */
  const focusing = (value) => () => {
    hasFocus = value;
    redraw();
  };

  function remark() {
    if (found instanceof Error) return failure(found);
    if (found?.more) return `${grouped(found.more)} more: keep typing`;
    return found?.matches.length ? null : "No subscriber, rule or pool fits that.";
  }

  return () => {
    const [all, isOpen, words] = [options(), hasFocus && found !== undefined, remark()];
    const input = h("input", {
      id: "search",
      type: "search",
      role: "combobox",
      placeholder: "Name, address or MAC",
      autocomplete: "off",
      spellcheck: "false",
      "aria-label": "Search by name, address or MAC",
      "aria-keyshortcuts": "/",
      "aria-controls": "results",
      "aria-expanded": String(isOpen),
      "aria-activedescendant": isOpen && all[selected] ? `result-${selected}` : null,
      oninput,
      onkeydown,
      onfocus: focusing(true),
      onblur: focusing(false),
    });
    const links = all.map(({ href, content }, place) => {
      const state = {
        id: `result-${place}`,
        role: "option",
        tabindex: -1,
        "aria-selected": String(place === selected),
      };
      return h("a", { ...state, href, onclick: clear }, content);
    });
    // A press would take the focus, and close the list before the click.
    const onmousedown = (/** @type {MouseEvent} */ event) => event.preventDefault();
    const listbox = h("div", { id: "results", role: "listbox", "aria-label": "Matches" }, links);
    const results = h(
      "div.results.card",
      { hidden: !isOpen, onmousedown },
      listbox,
      h("p.faint", { role: "status", hidden: !words }, words),
    );
    return h("div.search", { role: "search" }, input, results);
  };
}

/** @param {Match} match */
function describe({ name, kind, container, subscriber }) {
  const details = [subscriber?.circuit_name && name, subscriber?.addresses.slice(0, 2).join(", "), subscriber?.plan];
  const label = subscriber?.suspended ? badge("suspended", "bad") : badge(container ? "container" : kind);
  const title = h("b", null, h("bdi", null, subscriber?.circuit_name ?? name));
  return [h("span.row.spread", null, title, label), small(details.filter(Boolean).join(" · "))];
}
