// Numbers and users' text, as people read them.

/**
 * Shows what a terminal would act on, or what would reorder the text around it.
 * @param {string} text
 */
export function visible(text) {
  return text.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, (char) => {
    const code = char.charCodeAt(0);
    return code < 0x100 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

const integers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/** @param {number} value */
export function number(value) {
  return Math.abs(value) < 100 ? String(Number(value.toFixed(Math.abs(value) < 1 ? 2 : 1))) : integers.format(value);
}

/**
 * @param {number} amount
 * @param {string} noun
 */
export function count(amount, noun) {
  return `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

/** @param {number} share */
export function percent(share) {
  return `${Math.round(share * 100)}%`;
}

/** @param {number} ms */
export function duration(ms) {
  const seconds = Math.round(ms / 1000);
  /** @type {(size: number, unit: string, part: number, partUnit: string) => string} */
  const both = (size, unit, part, partUnit) => {
    const rest = Math.floor((seconds % size) / part);
    return `${Math.floor(seconds / size)}${unit}${rest ? ` ${rest}${partUnit}` : ""}`;
  };
  if (ms < 999.5) return `${ms < 10 ? Number(ms.toFixed(1)) : Math.round(ms)}ms`;
  if (seconds < 60) return `${Number((ms / 1000).toFixed(ms < 10_000 ? 2 : 1))}s`;
  if (seconds < 3600) return both(60, "m", 1, "s");
  return seconds < 86_400 ? both(3600, "h", 60, "m") : both(86_400, "d", 3600, "h");
}

/**
 * In three characters or so.
 * @param {number} ms
 */
export function brief(ms) {
  if (ms < 950) return ms < 50 ? "<.1s" : `.${Math.round(ms / 100)}s`;
  if (ms < 99_500) return `${Math.round(ms / 1000)}s`;
  if (ms < 5_970_000) return `${Math.round(ms / 60_000)}m`;
  return ms < 172_800_000 ? `${Math.round(ms / 3_600_000)}h` : `${Math.round(ms / 86_400_000)}d`;
}

/** @param {number} ms */
export function signed(ms) {
  return Math.abs(ms) < 0.05 ? "0ms" : `${ms < 0 ? "−" : "+"}${duration(Math.abs(ms))}`;
}

/** @param {number} amount */
export function bytes(amount) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(amount, 1)) / 10));
  const scaled = amount / 1024 ** power;
  return amount === 0 ? "0" : `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))}${"BKMGTP"[power]}`;
}

const times = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

/**
 * With its date, unless that is today's.
 * @param {string | number} time
 */
export function moment(time) {
  const at = new Date(time);
  return at.toDateString() === new Date().toDateString() ? times.format(at) : `${dates.format(at)} ${times.format(at)}`;
}

/** @param {string} text */
export function sentence(text) {
  return `${text.charAt(0).toUpperCase()}${text.slice(1)}${text.endsWith(".") ? "" : "."}`;
}
