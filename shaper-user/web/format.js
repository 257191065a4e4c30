// Quantities and times, as the command line writes them.

const PREFIXES = ["", "k", "M", "G", "T", "P", "E"];
export const NONE = "–";
export const [MINUTE, HOUR, DAY] = [60_000, 3_600_000, 86_400_000];

/**
 * Three digits under a decimal prefix.
 * @param {number} value
 * @param {string} unit
 */
export function scaled(value, unit) {
  const rounded = Number(value.toPrecision(3));
  const power = Math.max(0, Math.floor(Math.log10(rounded) / 3));
  return `${power ? Number((rounded / 1000 ** power).toPrecision(3)) : Math.round(rounded)} ${PREFIXES[power]}${unit}`;
}

/** @param {number} bits */
export const bitRate = (bits) => scaled(bits, "bit/s");
/** @param {Count} perSecond */
export const flowing = (perSecond) => bitRate(perSecond.bytes * 8);
/** @param {number} number */
export const grouped = (number) => number.toLocaleString("en");
/** @param {number | undefined} ms */
export const milliseconds = (ms) => (ms === undefined ? NONE : `${ms.toFixed(ms < 9.95 ? 1 : 0)} ms`);
/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
/** @param {Way} side */
export const way = (side) => capital(side.carries ?? side.direction);
/** @param {string} direction */
export const isOutbound = (direction) => ["upload", "egress"].includes(direction);

/**
 * The name by which the API knows it.
 * @param {{ name: string, kind?: Kind }} subject
 */
export const nameOf = ({ name, kind }) => (kind === "pool" ? `pool:${name}` : name);

/**
 * @param {number} number
 * @param {string} noun
 */
export const counted = (number, noun) => `${grouped(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number | null | undefined} share */
export function percent(share) {
  if (share == null) return NONE;
  if (share > 0 && share < 0.0005) return "<0.1%";
  return `${(share * 100).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
}

/**
 * The rate that holds here and now.
 * @param {Pick<Limited, "rate" | "part" | "lowered_to">} side
 * @returns {{ perSecond: number, unit: string } | undefined}
 */
export function limitOf({ part, lowered_to, rate }) {
  const speed = part ?? lowered_to;
  if (speed?.bytes_per_second) return { perSecond: speed.bytes_per_second * 8, unit: "bit/s" };
  if (speed?.packets_per_second) return { perSecond: speed.packets_per_second, unit: "pps" };
  const [, number, prefix = "", unit = ""] = rate?.match(/^([\d.]+) ?([kMGT]?)(bit\/s|pps)$/) ?? [];
  return number ? { perSecond: Number(number) * 1000 ** PREFIXES.indexOf(prefix), unit } : undefined;
}

/**
 * The share of both directions together that was resent.
 * @param {Tcp} tcp
 */
export function resent(tcp) {
  const ways = Object.values(tcp.retransmits ?? {}).filter((it) => it !== null);
  const all = ways.reduce((sum, it) => sum + it.segments, 0);
  return all ? ways.reduce((sum, it) => sum + it.share * it.segments, 0) / all : undefined;
}

/**
 * In its two largest units.
 * @param {number} seconds
 */
export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  const hours = Math.round(seconds / 3600);
  if (seconds < 120) return `${Math.ceil(seconds)} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
  return `${Math.floor(hours / 24)} d${hours % 24 ? ` ${hours % 24} h` : ""}`;
}

/** @param {Intl.DateTimeFormatOptions} options */
function inLocalTime(options) {
  const format = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return (/** @type {string | number} */ time) => format.format(new Date(time));
}

export const clock = inLocalTime({ hour: "2-digit", minute: "2-digit" });
export const exactClock = inLocalTime({ hour: "2-digit", minute: "2-digit", second: "2-digit" });
export const day = inLocalTime({ month: "short", day: "numeric" });
export const date = inLocalTime({ year: "numeric", month: "short", day: "numeric" });
export const moment = inLocalTime({ month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

/** @param {Fields} fields */
export function pairs(fields) {
  return Object.entries(fields)
    .map(([key, value]) => `${key.replaceAll("_", " ")} ${value ?? "unset"}`)
    .join(", ");
}
