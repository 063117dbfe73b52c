// A job's table of tasks.

import {
  Card,
  Chip,
  Empty,
  LONGEST_NAME,
  Pager,
  Pending,
  Search,
  Select,
  State,
  TASK_STATES,
  Table,
} from "../../components/parts.js";
import { ask, useLive } from "../../core/api.js";
import { abridge, duration, number, visible } from "../../core/format.js";
import { html, useEffect, useRef } from "../../core/lib.js";
import { catchUp, link, oneOf, query, route, whole } from "../../core/route.js";
import { note } from "../../core/scroll.js";
import { nodeName } from "./graph.js";
import { decidingAttempt, TaskPanel } from "./task.js";

/** @import { Live } from "../../core/api.js" */
/** @import { Pace } from "./task.js" */
/** @import { Changes, Route } from "../../core/route.js" */
/** @import { Attempt, GraphNode, Job, Task, Timing } from "api" */

const SHOWN = 20;
const ORDERS = { "": "In order", latest: "Latest first", slowest: "Slowest first" };
const TITLES = ["Task", "State", "Host", ">Wait", ">Transfer", ">Run"];

/** @type {(attempt: Attempt | undefined, part: keyof Timing) => unknown} */
function time(attempt, part) {
  return html`<td class="number">${attempt && html`${duration(attempt.actual[part])} <span class="quiet">(${duration(attempt.predicted[part])})</span>`}</td>`;
}

/** @param {{ task: Task, name: string, isChosen: boolean, onPick: () => void }} props */
function Row({ task, name, isChosen, onPick }) {
  const attempt = task.state === "waiting" ? undefined : decidingAttempt(task);
  return html`<tr class=${isChosen ? "chosen" : ""}>
    <td class="name">
      <a href=${link({ task: task.index, attempt: null, at: null })} title=${task.name} aria-current=${isChosen} onClick=${onPick}>${name}</a>
    </td>
    <td><${State} state=${task.state} />${task.attempts.length > 1 && html`<span class="quiet" title="Attempts"> ×${task.attempts.length}</span>`}</td>
    ${
      task.reused_from
        ? html`<td colspan="4" class="quiet">reused from job ${task.reused_from}</td>`
        : html`<td>${attempt && html`<a class="subtle" href=${link({ host: attempt.host, offset: null })} title="Only this host's tasks">${attempt.host}</a>`}${attempt && attempt.hosts.length > 1 && ` +${attempt.hosts.length - 1}`}</td>
    ${time(attempt, "wait_ms")}${time(attempt, "transfer_ms")}${time(attempt, "runtime_ms")}`
    }
  </tr>`;
}

/**
 * Until a task is picked, puts one in the address: a failed one, else one that runs. It stays until the filters change.
 * @param {Job} job
 * @param {Route["params"]} params
 * @param {Changes} filters
 * @param {Task[] | undefined} listed Once the list is that of these filters.
 * @returns {() => void} To be called when a task is picked.
 */
function useSuggestion(job, params, filters, listed) {
  const suggested = useRef({ filters: "", index: -1 });
  const [chosen, first, key] = [whole(params.task), listed?.[0]?.index, query(filters)];
  const isOutdated = chosen === suggested.current.index && !params.attempt && key !== suggested.current.filters;
  const isWanted = listed !== undefined && (chosen === undefined || isOutdated);
  useEffect(() => {
    if (!isWanted) return;
    const state = filters.state || (job.tasks.failed ? "failed" : "");
    const order = filters.order || (job.state === "running" && !state ? "latest" : "");
    const stop = new AbortController();
    ask(`/jobs/${job.id}/tasks${query({ ...filters, state, order, limit: 1 })}`, { signal: stop.signal })
      .then((response) => response.json())
      .catch(() => [])
      .then((/** @type {Task[]} */ [telling]) => {
        // The address changes a moment before this component hears of it.
        catchUp();
        if (stop.signal.aborted || route.value.path !== `/jobs/${job.id}` || whole(route.value.params.task) !== chosen)
          return;
        const index = telling?.index ?? first;
        suggested.current = { filters: key, index: index ?? -1 };
        note({ task: index });
      });
    return () => stop.abort();
  }, [isWanted, key, first === undefined]);
  return () => {
    suggested.current.index = -1;
  };
}

/** @param {Pick<Route, "params"> & { job: Job, nodes: GraphNode[], pace: Pace, canChange: boolean }} props */
export function Tasks({ job, nodes, params, pace, canChange }) {
  const states = Object.fromEntries([
    ["", "Any state"],
    ...TASK_STATES.map((state) => [state, `${state} (${number(job.tasks[state])})`]),
  ]);
  const [state, order, node] = [oneOf(params.state, states), oneOf(params.order, ORDERS), whole(params.node)];
  const [offset, { search, host }] = [whole(params.offset) ?? 0, params];
  const filters = { state, order, node, search, host };
  const path = `/jobs/${job.id}/tasks${query({ ...filters, offset, limit: SHOWN })}`;
  /** @type {Live<Task[]>} */
  const live = useLive(path, pace);
  const [tasks, chosen] = [live.data, whole(params.task)];
  const onPick = useSuggestion(job, params, filters, live.path === path ? tasks : undefined);
  const names = abridge(tasks?.map((task) => task.name) ?? [], LONGEST_NAME);
  const step = nodes[node ?? -1];
  const tools = html`
    ${step && html`<${Chip} name="node">${nodeName(step)}<//>`}
    ${host && html`<${Chip} name="host">on ${visible(host)}<//>`}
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
            ? html`<${Table} titles=${TITLES}>${tasks.map((task, index) => html`<${Row} key=${task.index} task=${task} name=${names[index]} isChosen=${task.index === chosen} onPick=${onPick} />`)}<//>`
            : html`<${Empty} title="No task matches"><a href=${unfiltered}>Show all tasks</a><//>`
      }
      <${Pager} noun="tasks" offset=${offset} size=${SHOWN} total=${live.total} />
    <//>
    ${chosen !== undefined && html`<${TaskPanel} key=${chosen} job=${job.id} index=${chosen} params=${params} pace=${pace} canChange=${canChange} />`}
  </div>`;
}
