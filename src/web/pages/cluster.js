// The cluster's page: use over time, queues, jobs and groups.

import { Chart, wholeSteps } from "../components/charts.js";
import { Card, Empty, Legend, Meter, Pager, Pending, Switch, Table, Tile, useTitle } from "../components/parts.js";
import { useLive } from "../core/api.js";
import { bytes, count, moment, number, percent, units } from "../core/format.js";
import { html } from "../core/lib.js";
import { oneOf, whole } from "../core/route.js";
import { Hosts, Pools } from "./hosts.js";
import { FIRST_JOB, JobTable } from "./jobs.js";
import { Services } from "./services.js";

/** @import { Live } from "../core/api.js" */
/** @import { Route } from "../core/route.js" */
/** @import { Cluster, Group, Job, Shares, Unfinished } from "api" */

/** @type {Record<string, [string, number]>} */
const SPANS = { "": ["2 min", 120], "15m": ["15 min", 900], "1h": ["1 hour", 3600], "1d": ["1 day", 86_400] };
const JOBS_SHOWN = 6;
const GROUPS_SHOWN = 6;

/** @param {{ label: string, of: Shares, format: (amount: number) => string }} props */
function UseTile({ label, of: { capacity, regular, opportunistic, idle }, format }) {
  const text = `${format(regular + opportunistic)} of ${format(capacity)}`;
  const reclaimed = regular + opportunistic + idle - capacity;
  return html`<${Tile} label=${label} value=${percent((regular + opportunistic) / (capacity || 1))}>
    <${Meter} parts=${Object.entries({ regular, opportunistic })} total=${Math.max(capacity, regular + opportunistic)} label=${text} />
    ${text}${reclaimed >= 0.001 && ` (${format(reclaimed)} reclaimed)`}, ${format(idle)} idle
  <//>`;
}

/** @param {{ cluster: Cluster }} props */
function Tiles({ cluster }) {
  /** @type {Live<Unfinished>} */
  const { data: left } = useLive("/backlog");
  const { now, hosts_down: down, hosts_draining: draining, ledger_leader: leader } = cluster;
  const others = [down && `${number(down)} down`, draining && `${number(draining)} draining`].filter(Boolean);
  return html`<div class="tiles">
    <${Tile} label="Hosts up" value=${number(cluster.hosts_up)} kind=${down ? "bad" : ""}>${others.join(", ") || "none down"}<//>
    <${UseTile} label="CPUs" of=${now.cpus} format=${units} />
    <${UseTile} label="Memory" of=${now.mem_bytes} format=${bytes} />
    <${Tile} label="Tasks running" value=${number(now.running)}>${left && count(left.jobs, "unfinished job")}<//>
    <${Tile} label="Tasks waiting" value=${left && number(left.waiting_tasks)}>${number(now.queued)} queued on hosts<//>
    <${Tile} label="Ledger's leader" value=${leader ?? "none"} kind=${leader ? "" : "bad"}>${leader ? count(cluster.ledger_voters, "voter") : "bring back most of its voters"}<//>
  </div>`;
}

/** @param {{ cluster: Cluster, seconds: number, ofMemory: boolean }} props */
function Charts({ cluster, seconds, ofMemory }) {
  const points = cluster.history;
  const end = Date.parse((points.at(-1) ?? cluster.now).at) / 1000;
  const axis = {
    xs: points.map((point) => Date.parse(point.at) / 1000),
    range: [end - seconds, end],
    x: { label: "At", isTime: true, format: (/** @type {number} */ at) => moment(at * 1000) },
  };
  /** @param {(shares: Shares) => number} part */
  const of = (part) => points.map((point) => part(ofMemory ? point.mem_bytes : point.cpus));
  /** @param {Shares} shares */
  const used = (shares) => shares.regular + shares.opportunistic;
  const use = [
    {
      label: "Idle",
      colour: "idle",
      values: of((all) => all.idle),
      heights: of((all) => used(all) + all.idle),
    },
    { label: "Opportunistic", colour: "opportunistic", values: of((all) => all.opportunistic), heights: of(used) },
    { label: "Regular", colour: "regular", values: of((all) => all.regular) },
  ];
  const capacity = { label: "Capacity", colour: "cancelled", values: of((all) => all.capacity) };
  const tasks = [
    { label: "Running", colour: "running", values: points.map((point) => point.running) },
    { label: "Queued", colour: "wait", values: points.map((point) => point.queued) },
  ];
  const resources = html`<${Switch} label="Resource" name="of" value=${ofMemory ? "memory" : ""} choices=${Object.entries({ "": "CPUs", memory: "Memory" })} />`;
  return html`<div class="columns">
    <${Card} title="Use" note="as tasks asked for it" tools=${resources}>
      <${Chart} ...${axis} label=${ofMemory ? "Memory in use" : "CPUs in use"} series=${[...use.map((one) => ({ ...one, isArea: true })), capacity]}
        format=${ofMemory ? bytes : number} steps=${wholeSteps(ofMemory ? 2 : 10)} />
    <//>
    <${Card} title="Tasks on hosts" note="the rest wait with their jobs">
      <${Chart} ...${axis} label="Tasks on hosts" series=${tasks} format=${number} steps=${wholeSteps(10)} />
    <//>
  </div>`;
}

function ActiveJobs() {
  /** @type {Live<Job[]>} */
  const live = useLive(`/jobs?ended=false&limit=${JOBS_SHOWN}`);
  const note = live.data?.length === JOBS_SHOWN && `the newest ${JOBS_SHOWN}`;
  return html`<${Card} title="Unfinished jobs" note=${note} tools=${html`<a href="#/jobs">All jobs</a>`}>
    ${
      !live.data
        ? html`<${Pending} live=${live} />`
        : live.data.length
          ? html`<${JobTable} jobs=${live.data} isBrief />`
          : html`<${Empty} title="Nothing is running" command=${FIRST_JOB}>A job shows here as soon as it is submitted. Try one:<//>`
    }
  <//>`;
}

/**
 * The quota that was set, if the present hosts allow only less.
 * @type {(group: Group, part: "cpus" | "mem_bytes") => number | null}
 */
function shrunkFrom(group, part) {
  const [set, limit] = [group[part], group.limit[part]];
  return set !== null && limit !== null && limit < set ? set : null;
}

/** @param {{ group: Group, part: "cpus" | "mem_bytes", capacity: number, format: (amount: number) => string }} props */
function GroupUse({ group, part, capacity, format }) {
  const [regular, opportunistic] = [group.regular[part], group.opportunistic[part]];
  const quota = group[part] === null ? null : (group.limit[part] ?? group[part]);
  const set = shrunkFrom(group, part);
  const limit = quota === null ? "" : ` of ${format(quota)}${set === null ? "" : ` (shrunk from ${format(set)})`}`;
  const text = `${format(regular)}${limit}${opportunistic ? `, +${format(opportunistic)}` : ""}`;
  const total = Math.max(capacity, regular + opportunistic, quota ?? 0);
  return html`<td class="use"><${Meter} parts=${Object.entries({ regular, opportunistic })} total=${total} mark=${quota} label=${text} />${text}</td>`;
}

/** @param {{ cluster: Cluster, offset: number }} props */
function Groups({ cluster: { now }, offset }) {
  /** @type {Live<Group[]>} */
  const live = useLive(`/groups?limit=${GROUPS_SHOWN}&offset=${offset}`);
  const rows = live.data?.map(
    (group) => html`<tr key=${group.name}>
      <td class="name">${group.name}</td>
      <td class="number">${group.weight}</td>
      <td class="number">${number(group.jobs)}</td>
      <${GroupUse} group=${group} part="cpus" capacity=${now.cpus.capacity} format=${units} />
      <${GroupUse} group=${group} part="mem_bytes" capacity=${now.mem_bytes.capacity} format=${bytes} />
    </tr>`,
  );
  const isUnshared = live.total === 1 && live.data?.every((group) => group.cpus === null && group.mem_bytes === null);
  const hasShrunk = live.data?.some((group) => shrunkFrom(group, "cpus") ?? shrunkFrom(group, "mem_bytes"));
  const legend = html`<${Legend} kinds=${{ regular: "Regular", opportunistic: "Opportunistic", quota: hasShrunk ? "Shrunk quota" : "Quota" }} />`;
  return html`<${Card} title="Groups" id="groups" tools=${legend}>
    ${rows ? html`<${Table} titles=${["Group", ">Weight", ">Jobs", "CPUs", "Memory"]}>${rows}<//>` : html`<${Pending} live=${live} />`}
    ${hasShrunk && html`<p class="notice">The quotas come to more than the hosts have, so all have shrunk in proportion.</p>`}
    ${isUnshared && html`<p class="quiet aside">No group has a quota. To promise a team its part: <code>apollo group set lab --cpus 8</code></p>`}
    <${Pager} name="groups" noun="groups" offset=${offset} size=${GROUPS_SHOWN} total=${live.total} />
  <//>`;
}

/** @param {Pick<Route, "params">} props */
export function ClusterPage({ params }) {
  useTitle("Cluster");
  const span = oneOf(params.span, SPANS);
  const seconds = SPANS[span]?.[1] ?? 0;
  /** @type {Live<Cluster>} */
  const live = useLive(`/cluster?history_s=${seconds}`);
  const cluster = live.data;
  return html`
    <header class="heading">
      <h1>Cluster</h1>
      <${Switch} label="Time shown" name="span" value=${span} choices=${Object.entries(SPANS).map(([key, [text]]) => [key, text])} />
    </header>
    ${
      !cluster
        ? html`<${Pending} live=${live} />`
        : html`
      <${Tiles} cluster=${cluster} />
      <${Charts} cluster=${cluster} seconds=${seconds} ofMemory=${params.of === "memory"} />
      <${Hosts} params=${params} now=${cluster.now.at} />
      <${Services} />
      <${Pools} />
      <div class="columns"><${ActiveJobs} /><${Groups} cluster=${cluster} offset=${whole(params.groups) ?? 0} /></div>`
    }`;
}
