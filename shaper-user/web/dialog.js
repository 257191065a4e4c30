// Asks for the terms of a change, shows what it will do, and only then makes it.

import { ask, Gone, url } from "./api.js";
import { byId, h, render } from "./dom.js";
import { scaled } from "./format.js";
import { button, failure, list, notice, prose, small } from "./widgets.js";

/** @import { Page } from "./page.js" */

/**
 * @typedef {Record<string, string>} Values
 * @typedef {{ name: string, label: string, value?: string, hint?: string, required?: boolean, options?: [string, string][] }} Field
 * @typedef {{ method: string, path: string, query?: Query, body?: object }} Change
 */

const TOAST_SECONDS = 8;
let toastTimer = 0;

/**
 * @param {Page} page
 * @param {string} title
 * @param {Field[]} fields
 * @param {(values: Values) => Change} change
 */
export function propose(page, title, fields, change) {
  /** The values that the dry run was made with. */
  let previewed = "";
  /** @type {(values: Values, dryRun: boolean) => Promise<Outcome>} */
  const make = (values, dry_run) => {
    const { method, path, query, body } = change(values);
    return ask(url(`/v1/${path}`, { ...query, dry_run }), { method, body: JSON.stringify(body) });
  };
  const submit = form(title, fields, "Preview", async (values, isUnedited) => {
    if (!isUnedited || previewed !== JSON.stringify(values)) {
      const outcome = await make(values, true);
      previewed = outcome.changed ? JSON.stringify(values) : "";
      if (!outcome.changed) return { shown: notice("", "This would change nothing.", list(warnings(outcome))) };
      const shown = notice(
        warnings(outcome).length ? "warn" : "",
        h("b", null, "Nothing has changed yet. This will be done:"),
        effects(outcome),
      );
      return { shown, next: "Apply" };
    }
    previewed = "";
    const outcome = await make(values, false).catch((error) => {
      throw error instanceof Gone
        ? new Error("the daemon has not answered: see under Changes whether this was done")
        : error;
    });
    toast(
      warnings(outcome).length ? "warn" : "good",
      h("b", null, outcome.changed ? "Done" : "Nothing has changed"),
      effects(outcome),
    );
    page.refresh();
    document.dispatchEvent(new Event("changed"));
    return undefined;
  });
  if (!fields.length) submit();
}

/**
 * Opens a dialog, and gives what submits it.
 * @param {string} title
 * @param {Field[]} fields
 * @param {string} action The word on its button.
 * @param {(values: Values, isUnedited: boolean) => Promise<{ shown: Child, next?: string } | undefined>} take With no result, it closes.
 */
export function form(title, fields, action, take) {
  const dialog = /** @type {HTMLDialogElement} */ (h("dialog.card", { "aria-labelledby": "dialog-title" }));
  /** @type {{ shown?: Child, next?: string }} */
  let result = {};
  let isBusy = false;

  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    const entries = [...new FormData(/** @type {HTMLFormElement} */ (event.target))];
    const values = Object.fromEntries(entries.map(([name, value]) => [name, String(value).trim()]));
    const isUnedited = result.next !== undefined;
    [result, isBusy] = [{ shown: h("p.faint", null, "Asking the daemon…") }, true];
    draw();
    const next = await take(values, isUnedited).catch((error) => ({
      shown: notice("bad", failure(error)),
    }));
    if (!next) return dialog.close();
    [result, isBusy] = [next, false];
    draw();
  }

  function oninput() {
    result = {};
    draw();
  }

  function draw() {
    const submit = h("button.primary", { type: "submit", "aria-disabled": String(isBusy) }, result.next ?? action);
    const buttons = h(
      "div.row",
      null,
      submit,
      button("Cancel", () => dialog.close()),
    );
    const shown = h("div", { "aria-live": "polite" }, result.shown);
    render(
      dialog,
      h("form.stack", { onsubmit, oninput }, h("h2", { id: "dialog-title" }, title), fields.map(field), shown, buttons),
    );
  }

  draw();
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return () => dialog.querySelector("form")?.requestSubmit();
}

/**
 * Trouble stays until it is dismissed.
 * @param {Tone} tone
 * @param {Child[]} content
 */
export function toast(tone, ...content) {
  const dismiss = () => render(byId("toast"), []);
  render(byId("toast"), notice(tone, content, tone !== "good" && h("p", null, button("Dismiss", dismiss, "small"))));
  clearTimeout(toastTimer);
  if (tone === "good") toastTimer = setTimeout(dismiss, TOAST_SECONDS * 1000);
}

/** @param {Field} field */
function field({ name, label, value = "", hint, required, options }) {
  const control = options
    ? h(
        "select",
        { name },
        options.map(([key, words]) => h("option", { value: key, selected: key === value }, words)),
      )
    : h("input", { name, value, required, autocomplete: "off" });
  return h("label", null, label, control, hint ? small(hint) : null);
}

/** @param {Outcome} outcome */
function warnings(outcome) {
  return (outcome.warnings ?? []).map((it) => prose(`Warning: ${typeof it === "string" ? it : it.message}`));
}

/** @param {Outcome} outcome */
function effects(outcome) {
  const left = (outcome.quotas ?? []).map(
    (it) => `that leaves ${scaled(it.remaining, it.unit === "bytes" ? "B" : " packets")}`,
  );
  return list([...[...outcome.changes, ...left].map(prose), ...warnings(outcome)]);
}
