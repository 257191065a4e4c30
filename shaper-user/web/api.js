// Requests to the daemon.

/** The daemon has not answered. */
export class Gone extends Error {
  constructor() {
    super("the daemon does not answer");
  }
}

/**
 * @param {string} path
 * @param {Query} query What is empty is left out.
 */
export function url(path, query = {}) {
  const pairs = Object.entries(query).filter(([, value]) => value != null && value !== "" && value !== false);
  return pairs.length ? `${path}?${new URLSearchParams(pairs.map(([key, value]) => [key, String(value)]))}` : path;
}

/**
 * Gives a response that is a success, and throws the daemon's words for any other.
 * @param {string} target
 * @param {RequestInit} options
 */
export async function send(target, options = {}) {
  const response = await fetch(target, options).catch(gone);
  if (response.ok) return response;
  // The same URL then shows the login page, and comes back here.
  if (response.status === 401) location.reload();
  /** @type {{ error: string, problems?: { severity: string, message: string }[] }} */
  const failure = await response.json().catch(gone);
  const errors = failure.problems?.filter((it) => it.severity === "error").map((it) => it.message);
  throw new Error(errors?.join("; ") || failure.error);
}

/**
 * @template T
 * @param {string} target
 * @param {RequestInit} options
 * @returns {Promise<T>}
 */
export async function ask(target, options = {}) {
  const response = await send(target, options);
  // By the daemon's clock, since the browser's may be wrong.
  return { ...(await response.json().catch(gone)), read_at: response.headers.get("Date") };
}

/**
 * Saves a response as a file, and gives its warnings.
 * @param {string} target
 * @param {string} name
 */
export async function download(target, name) {
  const response = await send(target);
  const href = URL.createObjectURL(await response.blob().catch(gone));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return response.headers.get("shaper-warning")?.split(", ").map(decodeURIComponent) ?? [];
}

/** @param {unknown} error */
export function asError(error) {
  return error instanceof Error ? error : new Error(String(error));
}

/**
 * An answer that is no JSON comes from a proxy that cannot reach the daemon.
 * @returns {never}
 */
function gone() {
  throw new Gone();
}
