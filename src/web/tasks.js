// A job's table of tasks.

import { SELDOM, useLive } from "./api.js";
import { duration, number } from "./format.js";
import { nodeName } from "./graph.js";
import { html, useRef } from "./lib.js";
import { Card, Empty, Pager, Pending, Search, Select, State, TASK_STATES, Table } from "./parts.js";
import { link, oneOf, query, whole } from "./route.js";
import { decidingAttempt, showTask, TaskPanel } from "./task.js";

/** @import { Live } from "./api.js" */
/** @import { Pace } from "./job.js" */
/** @import { Route } from "./route.js" */
/** @import { Attempt, GraphNode, Job, Task, Timing } from "api" */

const SHOWN = 20;
const ORDERS = { "": "In order", latest: "Latest first", slowest: "Slowest first" };
const TITLES = ["Task", "State", "Host", ">Wait", ">Transfer", ">Run"];

/** @type {(attempt: Attempt | undefined, part: keyof Timing) => unknown} */
function time(attempt, part) {
  return html`<td class="number">${attempt && html`${duration(attempt.actual[part])} <span class="quiet">(${duration(attempt.predicted[part])})</span>`}</td>`;
}

/** @param {{ task: Task, isChosen: boolean }} props */
function Row({ task, isChosen }) {
  const attempt = task.state === "waiting" ? undefined : decidingAttempt(task);
  return html`<tr class=${isChosen ? "chosen" : ""}>
    <td class="name">
      <a href=${link({ task: task.index, attempt: null, stream: null })} title=${task.name} aria-current=${isChosen} onClick=${showTask}>${task.name}</a>
    </td>
    <td><${State} state=${task.state} />${task.attempts.length > 1 && html`<span class="quiet" title="Attempts"> ×${task.attempts.length}</span>`}${task.reused_from && html`<span class="quiet"> in job ${task.reused_from}</span>`}</td>
    <td>${attempt && html`<a class="subtle" href=${link({ host: attempt.host, offset: null })} title="Only this host's tasks">${attempt.host}</a>`}</td>
    ${time(attempt, "wait_ms")}${time(attempt, "transfer_ms")}${time(attempt, "runtime_ms")}
  </tr>`;
}

/** @param {Pick<Route, "params"> & { job: Job, nodes: GraphNode[], pace: Pace }} props */
export function Tasks({ job, nodes, params, pace }) {
  const states = Object.fromEntries([
    ["", "Any state"],
    ...TASK_STATES.map((state) => [state, `${state} (${number(job.tasks[state])})`]),
  ]);
  const [state, order, node] = [oneOf(params.state, states), oneOf(params.order, ORDERS), whole(params.node)];
  const [offset, { search, host }] = [whole(params.offset) ?? 0, params];
  /** @type {Live<Task[]>} */
  const live = useLive(
    `/jobs/${job.id}/tasks${query({ state, order, node, search, host, offset, limit: SHOWN })}`,
    pace,
  );
  const tasks = live.data;
  // Until one is picked: a failed one, else one that runs. It stays, so that its log can be read.
  const telling = state || (job.tasks.failed ? "failed" : "");
  const hint = {
    state: telling,
    order: order || (job.state === "running" && !telling ? "latest" : ""),
    node,
    search,
    host,
  };
  const [latched, filters] = [
    useRef({ filters: "", index: -1 }),
    query({ state, order, node, search, host, failed: telling }),
  ];
  const isLatched = latched.current.filters === filters && latched.current.index >= 0;
  const path = params.task || isLatched ? null : `/jobs/${job.id}/tasks${query({ ...hint, limit: 1 })}`;
  /** @type {Live<Task[]>} */
  const suggested = useLive(path, { every: SELDOM });
  if (path && suggested.path === path)
    latched.current = { filters, index: (suggested.data?.[0] ?? tasks?.[0])?.index ?? -1 };
  const chosen = whole(params.task) ?? (latched.current.index < 0 ? undefined : latched.current.index);
  const step = nodes[node ?? -1];
  const tools = html`
    ${step && html`<a class="chip" href=${link({ node: null, offset: null })} title="Show all steps">${nodeName(step)} ×</a>`}
    ${host && html`<a class="chip" href=${link({ host: null, offset: null })} title="Show all hosts">on ${host} ×</a>`}
    <${Search} label="Name" value=${search} />
    <${Select} label="State" name="state" value=${state} choices=${states} />
    <${Select} label="Order" name="order" value=${order} choices=${ORDERS} />`;
  const unfiltered = link({ state: null, node: null, search: null, host: null, offset: null });
  return html`<div class="columns uneven">
    <${Card} title="Tasks" id="tasks" note="actual (predicted)" tools=${tools}>
      ${
        !tasks
          ? html`<${Pending} live=${live} />`
          : tasks.length
            ? html`<${Table} titles=${TITLES}>${tasks.map((task) => html`<${Row} key=${task.index} task=${task} isChosen=${task.index === chosen} />`)}<//>`
            : html`<${Empty} title="No task matches"><a href=${unfiltered}>Show all tasks</a><//>`
      }
      <${Pager} noun="tasks" offset=${offset} size=${SHOWN} total=${live.total} />
    <//>
    ${chosen !== undefined && html`<${TaskPanel} key=${chosen} job=${job.id} index=${chosen} params=${params} pace=${pace} />`}
  </div>`;
}
