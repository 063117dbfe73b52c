// What runs where now, and who has used how much.

import { Card, Empty, Pending, Switch, Table, useTitle } from "../components/parts.js";
import { useLive } from "../core/api.js";
import { bytes, duration, number, units } from "../core/format.js";
import { html } from "../core/lib.js";
import { oneOf, query } from "../core/route.js";

/** @import { Live } from "../core/api.js" */
/** @import { Route } from "../core/route.js" */
/** @import { Running, Usage } from "api" */

const TASKS_SHOWN = 25;
const PAYERS = { "": "Users", group: "Groups" };
const SPANS = { "": "1 day", "7d": "7 days", "30d": "30 days" };

function RunningTasks() {
  /** @type {Live<Running>} */
  const live = useLive(`/running?limit=${TASKS_SHOWN}`, { every: 2000 });
  const running = live.data;
  const rows = running?.tasks.map(
    (task) => html`<tr key=${`${task.job} ${task.index} ${task.host}`}>
      <td class="name"><a href="#/jobs/${task.job}">${task.job} ${task.job_name}</a></td>
      <td class="name">${task.task === null ? "Moving files" : html`<a href="#/jobs/${task.job}?task=${task.index}&at=task">${task.task}</a>`}</td>
      <td>${task.user}</td>
      <td>${task.host}</td>
      <td>${task.frozen ? "frozen" : task.class}</td>
      <td class="number">${task.used_cpus === null ? "–" : task.used_cpus.toFixed(1)} of ${units(task.cpus)}</td>
      <td class="number">${task.used_mem_bytes === null ? "–" : bytes(task.used_mem_bytes)}${task.mem_bytes > 0 && ` of ${bytes(task.mem_bytes)}`}</td>
      <td class="number">${duration(task.runtime_ms)}</td>
    </tr>`,
  );
  const note = running && running.total > TASKS_SHOWN && `the busiest of ${number(running.total)}`;
  return html`<${Card} title="Running now" id="running" note=${note}>
    ${
      !rows
        ? html`<${Pending} live=${live} />`
        : rows.length
          ? html`<${Table} titles=${["Job", "Task", "User", "Host", "Class", ">CPUs", ">Memory", ">Time"]}>${rows}<//>`
          : html`<${Empty} title="No task is running" />`
    }
    ${!!running?.silent_hosts.length && html`<p class="notice">No answer from ${running.silent_hosts.join(", ")}.</p>`}
  <//>`;
}

/** @param {Pick<Route, "params">} props */
function Hours({ params }) {
  const [by, since] = [oneOf(params.by, PAYERS), oneOf(params.since, SPANS)];
  /** @type {Live<Usage[]>} */
  const live = useLive(`/usage${query({ by, since: since || "1d" })}`, { every: 60_000 });
  const rows = live.data?.map(
    (sum) => html`<tr key=${sum.name}>
      <td class="name">${sum.name}</td>
      ${[sum.jobs, sum.attempts].map((amount) => html`<td class="number">${number(amount)}</td>`)}
      ${[sum.cpu_hours, sum.used_cpu_hours, sum.gpu_hours, sum.mem_gib_hours].map((hours) => html`<td class="number">${hours.toFixed(2)}</td>`)}
    </tr>`,
  );
  const tools = html`
    <${Switch} label="Added up by" name="by" value=${by} choices=${Object.entries(PAYERS)} />
    <${Switch} label="Time counted" name="since" value=${since} choices=${Object.entries(SPANS)} />`;
  const titles = [
    by ? "Group" : "User",
    ">Jobs",
    ">Attempts",
    ">CPU-hours",
    ">Of those used",
    ">GPU-hours",
    ">GiB-hours",
  ];
  return html`<${Card} title="Hours reserved" id="hours" tools=${tools}>
    ${!rows ? html`<${Pending} live=${live} />` : rows.length ? html`<${Table} titles=${titles}>${rows}<//>` : html`<${Empty} title="No task has run in that time" />`}
  <//>`;
}

/** @param {Pick<Route, "params">} props */
export function UsagePage({ params }) {
  useTitle("Usage");
  return html`<header class="heading"><h1>Usage</h1></header><${RunningTasks} /><${Hours} params=${params} />`;
}
