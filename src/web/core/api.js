// Requests to the API: single ones, and polls.

import { visible } from "./format.js";
import { useEffect, useState } from "./lib.js";
import { paused, Store, token } from "./store.js";

/** @import { Changes } from "./route.js" */

const SECOND = 1000;
/** A request that takes long is repeated only after this many times as long, so that looking costs the cluster little. */
const RESTRAINT = 25;
const LONGEST_REST = 30 * SECOND;
const SLOW = 4 * SECOND;
const LONGEST_HOLD = 400;
const PATIENCE = 120 * SECOND;
/** The polling interval for data that should not change. */
export const SELDOM = 3600 * SECOND;

export class Refusal extends Error {
  /**
   * @param {number} status Zero if there was no answer.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The token that the server last turned down. */
export const refusedToken = new Store("");
/** What keeps some part of the page from being up to date. */
export const trouble = new Store("");
/** @type {Map<object, string>} */
const troubles = new Map();
/** Its value changes when every poll should be repeated at once. */
const nudge = new Store({});

export function refresh() {
  nudge.set({});
}
document.addEventListener("visibilitychange", () => paused.value || refresh());
token.listen(() => refusedToken.set(""));
paused.listen(() => paused.value || refresh());

/**
 * @param {string} path
 * @param {RequestInit} options
 * @param {string} sent
 */
export async function ask(path, options = {}, sent = token.value) {
  const headers = {
    Authorization: `Bearer ${encodeURIComponent(sent)}`,
    ...(options.body ? { "Content-Type": "application/json" } : {}),
  };
  const response = await fetch(`api/v1${path}`, { ...options, headers }).catch(() => {
    throw new Refusal(0, "The daemon does not answer");
  });
  if (response.ok) return response;
  if (response.status === 401 && sent === token.value) refusedToken.set(sent);
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, visible(String(body.error ?? response.statusText)));
}

/**
 * Escapes invisible characters in every string of an answer, so that none reaches a page.
 * @param {string} text
 * @returns {unknown}
 */
function parse(text) {
  const isPlain = !/\\|[\u007f-\u009f\u202a-\u202e\u2066-\u2069]/.test(text);
  return JSON.parse(text, isPlain ? undefined : (_, value) => (typeof value === "string" ? visible(value) : value));
}

/**
 * The parameter that leads to the page which a header names.
 * @param {Response} response
 * @param {string} header
 */
function cursorIn(response, header) {
  const [, name, value] = /[?&](before|after)=(\d+)/.exec(response.headers.get(header) ?? "") ?? [];
  return name ? { [name]: value } : undefined;
}

/** @type {(() => void)[]} */
const held = [];
let [polling, holdTimer] = [0, 0];

/** Answers to polls are shown together, as painting the page costs more than all the rest. */
function release() {
  clearTimeout(holdTimer);
  for (const show of held.splice(0)) show();
}

/** @param {() => void} show */
function hold(show) {
  if (held.push(show) === 1) holdTimer = setTimeout(release, LONGEST_HOLD);
}

/**
 * @template T
 * @typedef {{ path?: string | null, data?: T, total?: number, next?: Changes, previous?: Changes, error?: Refusal }} Live
 */

/**
 * Polls while the page is visible. The last answer stays until there is another.
 * @param {string | null} path
 * @param {{ every?: number, version?: unknown, isLog?: boolean, always?: boolean, as?: string }} options A new
 *   `version` asks at once. With `always` it asks even while the page is hidden or paused. `as` is another token than the login's.
 * @returns {Live<any>}
 */
export function useLive(path, { every = SECOND, version, isLog = false, always = false, as } = {}) {
  const [live, setLive] = useState(/** @type {Live<unknown>} */ ({}));
  useEffect(() => {
    if (path === null) return;
    const stop = new AbortController();
    let [timer, isAsking, lastText, lastTook, failures] = [0, false, /** @type {string | null} */ (null), 0, 0];

    /** @param {string} [message] */
    function report(message) {
      if (message && !isLog && !stop.signal.aborted) troubles.set(stop, message);
      else troubles.delete(stop);
      trouble.set(troubles.values().next().value ?? "");
    }

    async function take() {
      const response = await ask(
        `${path}`,
        { signal: AbortSignal.any([stop.signal, AbortSignal.timeout(PATIENCE)]) },
        as,
      );
      const [text, count] = [await response.text(), response.headers.get("x-total-count")];
      const [next, previous] = [cursorIn(response, "link"), cursorIn(response, "x-previous-page")];
      const whole = `${JSON.stringify([count, next, previous])}${text}`;
      if (!stop.signal.aborted && lastText !== whole) {
        lastText = whole;
        const data = isLog ? text : parse(text);
        hold(() => stop.signal.aborted || setLive({ path, data, total: Number(count), next, previous }));
      }
    }

    async function poll() {
      clearTimeout(timer);
      if (isAsking || (document.hidden && !always)) return;
      isAsking = true;
      polling += 1;
      const start = performance.now();
      const slow = setTimeout(() => report(troubles.get(stop) ?? "The cluster is slow to answer"), SLOW);
      let rest = every;
      try {
        await take();
        report();
        const took = performance.now() - start;
        // Only two slow answers in a row slow the polling, since the first may have had to load the job.
        rest = Math.max(every, Math.min(RESTRAINT * Math.min(took, lastTook), LONGEST_REST));
        [lastTook, failures] = [took, 0];
      } catch (thrown) {
        const error = thrown instanceof Refusal ? thrown : new Refusal(0, "The answer was cut short");
        [lastText, failures] = [null, failures + 1];
        rest = Math.min(Math.ceil(failures / 3) * SECOND + performance.now() - start - SECOND / 2, LONGEST_REST / 3);
        // The error is queued behind any answer that is held back, which would otherwise wipe it.
        hold(() => stop.signal.aborted || setLive((before) => ({ ...before, error })));
        report([401, 404].includes(error.status) ? undefined : error.message);
      }
      clearTimeout(slow);
      isAsking = false;
      polling -= 1;
      if (polling === 0) release();
      // Polls fall on whole seconds, so that the parts of a page ask together.
      const period = Math.ceil(rest / SECOND) * SECOND;
      const wait = period - (Date.now() % (period === 2 * SECOND ? period : SECOND));
      if (!stop.signal.aborted) timer = setTimeout(() => (paused.value && !always) || poll(), wait);
    }

    // What troubled the last page is likely to trouble this one.
    report(trouble.value);
    poll();
    const unlisten = nudge.listen(poll);
    return () => {
      stop.abort();
      clearTimeout(timer);
      unlisten();
      setLive((before) => (before.error ? { ...before, error: undefined } : before));
      setTimeout(report, 200);
    };
  }, [path, every, version, isLog, always, as]);
  return live;
}
