// A card for each host, with its wait-time matrix as a heat map, and a table of the pools that start hosts.

import { Card, Empty, Legend, Meter, Pager, Pending, Search, Select, State, Table } from "../components/parts.js";
import { useLive } from "../core/api.js";
import { brief, bytes, count, duration, number, room, sentence, units } from "../core/format.js";
import { html } from "../core/lib.js";
import { oneOf, query, whole } from "../core/route.js";

/** @import { Live } from "../core/api.js" */
/** @import { Route } from "../core/route.js" */
/** @import { Host, Matrix, Pool } from "api" */

const SHOWN = 12;
const STATES = { "": "Any state", up: "Up", draining: "Draining", down: "Down" };
const ORDERS = { "": "As they joined", wait: "Longest wait first", use: "Fullest first", age: "Oldest report first" };
/** The least wait of each shade after the first. */
const SHADES = [1, 1000, 10_000, 60_000, 3_600_000];
const SHADE_NAMES = { heat0: "now", heat1: "< 1s", heat2: "< 10s", heat3: "< 1m", heat4: "< 1h", heat5: "more" };
/** A wait this long is for the room of a service, which does not end. */
const NEVER_MS = 45 * 86_400_000;
/** Job managers distrust a host whose report is older than this. */
const OVERDUE_MS = 2000;
/** Pools are polled seldom, since each answer takes a reading of the whole roster. */
const POOLS_EVERY_MS = 5000;

/** @param {{ name: string, matrix: Matrix }} props */
function HeatMap({ name, matrix }) {
  /** @param {number} wait */
  const text = (wait) => (wait >= NEVER_MS ? "never" : `${brief(wait)}${matrix.is_guess ? "?" : ""}`);
  /** @param {number} wait */
  const cell = (wait) =>
    html`<td class="heat${SHADES.filter((least) => wait >= least).length}">${wait ? text(wait) : "0"}</td>`;
  const sizes = matrix.mem_bytes.map((size) => (size ? room(size) : "0B"));
  // The host's whole memory may be a trifle more than the size before it.
  const heads = sizes.map((size, index) => html`<th scope="col">${size}${size === sizes[index - 1] && "+"}</th>`);
  return html`<table class="matrix" aria-label="The wait on ${name}, by CPUs and memory">
    <tr><th scope="col">CPUs</th>${heads}</tr>
    ${matrix.wait_ms.map((row, index) => html`<tr><th scope="row">${matrix.cpus[index]}</th>${row.map(cell)}</tr>`)}
  </table>`;
}

/** @param {{ text: string, used: number, opportunistic: number, capacity: number }} props */
function HostUse({ text, used, opportunistic, capacity }) {
  const parts = Object.entries({ regular: used - opportunistic, opportunistic });
  return html`<div class="quiet"><${Meter} parts=${parts} total=${Math.max(capacity, used)} label=${text} />${text}</div>`;
}

/**
 * What to say of a temporary host's time.
 * @param {Host} host
 * @param {string} now By the cluster's clock, which the browser's may be far from.
 */
function stay({ closes_at: closes, state }, now) {
  if (!closes || state === "down") return "temporary";
  const seconds = Math.floor((Date.parse(closes) - Date.parse(now)) / 1000);
  return `temporary, ${seconds > 0 ? `${duration(seconds * 1000)} left` : "leaving"}`;
}

/** @param {{ host: Host, now: string }} props */
function HostCard({ host, now }) {
  const [age, isUnheard] = [host.report_age_ms, host.state === "down" || host.report_age_ms === null];
  const remarks = [
    host.temporary && stay(host, now),
    host.ledger_leader ? "ledger's leader" : host.ledger_voter && "voter",
    host.gpus > 0 && `${units(host.used_gpus)} of ${count(host.gpus, "GPU")}`,
    !isUnheard && host.matrix.is_guess && "waits with ? are guesses",
    host.frozen > 0 && `${number(host.frozen)} frozen`,
    host.slowness !== 1 && `${number(host.slowness)} × as slow`,
    ...Object.entries(host.labels).map(([key, value]) => `${key}=${value}`),
  ];
  return html`<article class="host ${host.state}">
    <header><h3 title=${`${host.name} at ${host.address}`}>${host.name}</h3><${State} state=${host.state} /></header>
    ${
      isUnheard
        ? html`<p class="empty quiet">${age === null ? "Not heard from since this daemon started." : `Last heard from ${duration(age)} ago.`}</p>`
        : html`
      <div class="pair">
        <${HostUse} text="${units(host.used_cpus)} of ${units(host.cpus)} CPUs" used=${host.used_cpus} opportunistic=${host.opportunistic.cpus} capacity=${host.cpus} />
        <${HostUse} text="${bytes(host.used_mem_bytes)} of ${room(host.mem_bytes)} memory" used=${host.used_mem_bytes} opportunistic=${host.opportunistic.mem_bytes} capacity=${host.mem_bytes} />
      </div>
      ${host.matrix.cpus.length ? html`<${HeatMap} name=${host.name} matrix=${host.matrix} />` : html`<p class="empty quiet">It takes no new task.</p>`}
      <p class="quiet spread">
        <span>${number(host.running)} running, ${number(host.queued)} queued</span>
        <span class=${(age ?? 0) > OVERDUE_MS ? "overdue" : ""}>${((age ?? 0) / 1000).toFixed(1)}s old</span>
      </p>`
    }
    ${!isUnheard && !host.has_lease && html`<p class="notice bad">No lease from the ledger, so its in-place tasks stand still.</p>`}
    ${host.disk_full && html`<p class="notice bad">Its disk is full.</p>`}
    ${host.blamed && html`<p class="notice">Avoided for ${duration(host.blamed.left_ms)}: tasks of <a href="#/jobs/${host.blamed.job}">job ${host.blamed.job}</a> fail only here.</p>`}
    <p class="tags">${remarks.map((remark) => remark && html`<span>${remark}</span>`)}</p>
  </article>`;
}

/** @param {Pick<Route, "params"> & { now: string }} props */
export function Hosts({ params, now }) {
  const [state, order, offset] = [oneOf(params.state, STATES), oneOf(params.order, ORDERS), whole(params.offset) ?? 0];
  /** @type {Live<Host[]>} */
  const live = useLive(`/hosts${query({ search: params.search, state, order, offset, limit: SHOWN })}`);
  const tools = html`
    <${Legend} kinds=${SHADE_NAMES} />
    <${Search} label="Name or label" value=${params.search} />
    <${Select} label="State" name="state" value=${state} choices=${STATES} />
    <${Select} label="Order" name="order" value=${order} choices=${ORDERS} />`;
  return html`<${Card} title="Hosts" id="hosts" note="how long a new regular task would wait" tools=${tools}>
    ${
      !live.data
        ? html`<${Pending} live=${live} />`
        : live.data.length
          ? html`<div class="hosts">${live.data.map((host) => html`<${HostCard} key=${host.name} host=${host} now=${now} />`)}</div>`
          : html`<${Empty} title="No host matches"><a href="#/">Show all hosts</a><//>`
    }
    <${Pager} noun="hosts" offset=${offset} size=${SHOWN} total=${live.total} />
  <//>`;
}

/** @param {{ pool: Pool }} props */
function Holdup({ pool: { trouble, retry_in_ms: retry, queued_for: reason, wanted, hosts, max } }) {
  if (!trouble && !reason) return wanted > 0 && hosts.length >= max ? "It has as many hosts as it may." : null;
  const heading = retry ? `Tries again in ${brief(retry)}` : "Last trouble";
  return html`
    ${trouble && html`<p class="notice bad">${sentence(`${heading}: ${trouble}`)}</p>`}
    ${reason && html`<p>Waits in Slurm's queue: ${reason}</p>`}`;
}

export function Pools() {
  /** @type {Live<Pool[]>} */
  const { data: pools } = useLive("/pools", { every: POOLS_EVERY_MS });
  if (!pools?.length) return null;
  const rows = pools.map(
    (pool) => html`<tr key=${pool.name}>
      <td title=${pool.sbatch_flags.join(" ")}>${pool.name}</td>
      <td>${pool.host}</td>
      ${[pool.hosts.length, pool.starting, pool.queued, pool.max].map((amount) => html`<td class="number">${number(amount)}</td>`)}
      <td class="name holdup"><${Holdup} pool=${pool} /></td>
    </tr>`,
  );
  return html`<${Card} title="Pools" id="pools" note="temporary hosts from Slurm">
    <${Table} titles=${["Pool", "On", ">Hosts", ">Starting", ">Queued", ">Max", "Held back by"]}>${rows}<//>
  <//>`;
}
