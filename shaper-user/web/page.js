// One screen while it is open: the reports that it follows, and its part of the URL.

import { asError, ask, Gone, url } from "./api.js";

/** For the first reading of a report that measures rates. */
export const QUICKLY = { interval: "100ms" };
const RETRY_SECONDS = 1;
const ROLES = ["view", "support", "admin"];
/** Beyond so many subscribers, a report takes the daemon long enough to ask less often. */
const MANY_SUBSCRIBERS = 10_000;

/**
 * @template T
 * @typedef {object} Following
 * @property {number} [every] How many of the page's periods pass between two readings. With none, it is read once.
 * @property {Query} [first] Makes the first reading quick, to have something to show.
 * @property {number} [patience] The seconds after which silence means that the daemon is gone.
 * @property {(data: T) => void} [took] Gets each reading.
 */

/**
 * A report that is kept fresh.
 * @template T
 */
export class Feed {
  /** @type {T | undefined} */
  data;
  /** @type {Error | undefined} */
  error;
  #target = "";
  #running = new AbortController();

  /**
   * @param {Page} page
   * @param {string} path
   * @param {() => Query | undefined} query With none, there is nothing to read yet.
   * @param {Following<T>} following
   */
  constructor(page, path, query, following) {
    this.page = page;
    this.path = path;
    this.query = query;
    this.following = following;
  }

  /** Starts afresh if its query has changed. */
  follow() {
    const query = this.query();
    if (!query || url(this.path, query) === this.#target) return;
    this.#target = url(this.path, query);
    this.data = this.error = undefined;
    this.refresh();
  }

  refresh() {
    this.stop();
    if (this.#target) void this.#read(this.#running.signal);
  }

  stop() {
    this.#running.abort();
    this.#running = new AbortController();
  }

  /** @param {AbortSignal} signal */
  async #read(signal) {
    const { every, first, patience, took } = this.following;
    let quickly = this.data ? undefined : first;
    let maxAge = 0;
    while (!signal.aborted) {
      const target = quickly ? url(this.path, { ...this.query(), ...quickly }) : this.#target;
      // Pages share a reading that is no older than their own last one.
      const headers = every ? { "Cache-Control": `max-age=${maxAge}` } : undefined;
      const signals = AbortSignal.any(patience ? [signal, AbortSignal.timeout(patience * 1000)] : [signal]);
      try {
        /** @type {T} */
        const data = await ask(target, { signal: signals, headers });
        if (signal.aborted) return;
        [this.data, this.error] = [data, undefined];
        took?.(data);
      } catch (error) {
        if (signal.aborted) return;
        this.error = asError(error);
      }
      this.page.follow();
      if (!every && !(this.error instanceof Gone)) return;
      maxAge = this.error instanceof Gone ? RETRY_SECONDS : (every ?? 0) * this.page.period;
      if (quickly && !this.error) quickly = undefined;
      else await sleep(maxAge);
    }
  }
}

export class Page {
  /** @type {{ follow(): void, refresh(): void, stop(): void }[]} */
  #feeds = [];
  /** The time that the pointer or the arrow keys have picked in each chart. @type {Map<string, number>} */
  cursors = new Map();
  title = "";
  isOpen = true;

  /** @param {{ session?: Session, status?: Status, redraw(): void }} app */
  constructor(app) {
    this.app = app;
  }

  /** The seconds between two readings of what is live. */
  get period() {
    return (this.app.status?.subscribers ?? 0) > MANY_SUBSCRIBERS ? 5 : 2;
  }

  /** @param {Role} role */
  may(role) {
    return ROLES.indexOf(this.app.session?.role ?? "view") >= ROLES.indexOf(role);
  }

  /**
   * @template T
   * @param {string} route
   * @param {() => Query | undefined} query
   * @param {Following<T>} following
   * @returns {Feed<T>}
   */
  feed(route, query, following = {}) {
    const feed = new Feed(this, `/v1/${route}`, query, following);
    this.#feeds.push(feed);
    return feed;
  }

  /** @param {string} key */
  get(key) {
    return new URLSearchParams(location.search).get(key) ?? "";
  }

  /**
   * Keeps a choice in the URL.
   * @param {Query} query
   */
  set(query) {
    const present = Object.fromEntries(new URLSearchParams(location.search));
    history.replaceState(null, "", url(location.pathname, { ...present, ...query }));
    this.follow();
  }

  follow() {
    for (const feed of this.#feeds) feed.follow();
    this.app.redraw();
  }

  refresh() {
    for (const feed of this.#feeds) feed.refresh();
  }

  close() {
    this.isOpen = false;
    for (const feed of this.#feeds.splice(0)) feed.stop();
  }
}

/**
 * It lasts for as long as nobody sees the page, so that a hidden tab costs the daemon nothing.
 * @param {number} seconds
 */
export async function sleep(seconds) {
  await new Promise((wake) => setTimeout(wake, seconds * 1000));
  if (document.hidden) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
}
