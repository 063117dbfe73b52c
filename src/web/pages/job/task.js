// One task: why it waits or went where it did, its attempts, and its log.

import { Log } from "../../components/log.js";
import { Card, JobLinks, Meter, Pending, State, Table } from "../../components/parts.js";
import { ask, refresh, useLive } from "../../core/api.js";
import { bytes, duration, sentence } from "../../core/format.js";
import { html, useLayoutEffect, useRef, useState } from "../../core/lib.js";
import { link, whole } from "../../core/route.js";
import { note } from "../../core/scroll.js";

/** @import { Live } from "../../core/api.js" */
/** @import { Route } from "../../core/route.js" */
/** @import { Attempt, Task, Why } from "api" */
/** @typedef {{ every: number, version: string }} Pace How often to poll, and a text whose change polls at once. */

/** @param {Task} task */
export function decidingAttempt(task) {
  return task.attempts[(task.deciding_attempt ?? 0) - 1];
}

/** @param {{ why: Why }} props */
function Reason({ why }) {
  const rows = why.candidates.map((one) => {
    const times = [one.wait_ms, one.transfer_ms, one.runtime_ms, one.wait_ms + one.transfer_ms + one.runtime_ms];
    return html`<tr><td>${one.host}${one.avoided && html`<span class="quiet"> avoided</span>`}</td>${times.map((ms) => html`<td class="number">${duration(ms)}</td>`)}</tr>`;
  });
  const start = why.start_in_ms !== null && duration(why.start_in_ms);
  const when =
    why.basis === "guess" ? `It may start in ${start}, which is a guess.` : `It should start in about ${start}.`;
  return html`
    <p id="why">${why.reason} ${start && when}</p>
    ${why.fetch && html`<${Meter} parts=${[["transfer", why.fetch.fetched_bytes]]} total=${why.fetch.total_bytes} label="Inputs fetched" />`}
    ${why.blocked_by.length > 0 && html`<p id="blocked-by">In its job's way: <${JobLinks} ids=${why.blocked_by} />.</p>`}
    ${rows.length > 0 && why.waits_for && html`<p class="quiet">By the hosts' matrices, which leave out the tasks that other jobs have yet to send:</p>`}
    ${rows.length > 0 && html`<${Table} titles=${["Candidate", ">Wait", ">Transfer", ">Run", ">Finish"]}>${rows}<//>`}
    ${why.corrections.map((text) => html`<p class="quiet">${sentence(text)}</p>`)}`;
}

/**
 * An attempt whose job was cancelled has no outcome until its host reports, which a lost one never does.
 * @type {(task: Task, attempt: Attempt) => string}
 */
function stateOf(task, attempt) {
  return attempt.outcome ?? (task.state === "cancelled" ? "cancelled" : attempt.frozen ? "frozen" : "running");
}

/**
 * Why the attempt that is shown ended. Where the task's state does not rest on that, it says so.
 * @param {{ task: Task, attempt: Attempt, number: number }} props
 */
function Cause({ task, attempt, number }) {
  const deciding = decidingAttempt(task);
  if (deciding && deciding !== attempt) {
    return html`<p class="notice">
      This is attempt ${number} of ${task.attempts.length}${attempt.cause && `: ${attempt.cause}`}.${" "}
      <a href=${link({ attempt: null })}>Show attempt ${task.deciding_attempt} (${stateOf(task, deciding).replaceAll("_", " ")})</a>
    </p>`;
  }
  const cause = task.cause ?? attempt.cause;
  const text = task.state === "waiting" ? `It is to run again. Attempt ${number} ended: ${cause}` : cause;
  return cause && text && html`<p class="notice ${task.state === "failed" ? "bad" : ""}">${sentence(text)}</p>`;
}

/** @param {Pick<Route, "params"> & { job: number, task: Task }} props */
function Attempts({ job, task, params }) {
  const [asked, deciding] = [whole(params.attempt) ?? 0, task.deciding_attempt ?? 0];
  // A reader who was looking at the deciding attempt moves on to the one that decides now.
  const counted = useRef(deciding);
  useLayoutEffect(() => {
    if (asked === counted.current && asked !== deciding) note({ attempt: null });
    counted.current = deciding;
  }, [deciding]);
  const number = task.attempts[asked - 1] ? asked : deciding;
  const attempt = task.attempts[number - 1];
  if (!attempt) return null;
  const rows = task.attempts.map(
    (one, index) => html`<tr class=${index + 1 === number && task.attempts.length > 1 ? "chosen" : ""}>
      <td><a href=${link({ task: task.index, attempt: index + 1, at: null })}>${index + 1}, on ${one.hosts.join(", ")}</a></td>
      <td><${State} state=${stateOf(task, one)} /></td>
      <td>${one.class}</td>
      <td class="number">${duration(one.actual.runtime_ms)}</td>
      <td class="number">${one.peak_mem_bytes ? bytes(one.peak_mem_bytes) : ""}</td>
    </tr>`,
  );
  return html`
    <${Cause} task=${task} attempt=${attempt} number=${number} />
    <${Log} key=${number} job=${job} task=${task.index} number=${number} attempt=${attempt} />
    <${Table} titles=${["Attempt", "Outcome", "Class", ">Run", ">Peak memory"]}>${rows}<//>`;
}

/** @param {{ job: number, index: number }} props */
function CancelTask({ job, index }) {
  const [isAsking, setAsking] = useState(false);
  const [error, setError] = useState("");
  const cancel = async () => {
    setAsking(false);
    await ask(`/jobs/${job}/tasks/${index}/cancel`, { method: "POST" }).catch((refusal) => setError(refusal.message));
    refresh();
  };
  // The second question is not where the first button was, so a double click cannot answer it.
  return html`
    ${error && html`<span class="notice bad" role="alert">${sentence(error)}</span>`}
    ${isAsking && html`<button type="button" class="danger" onClick=${cancel}>Yes, and skip what needs it</button>`}
    <button type="button" onClick=${() => setAsking(!isAsking)}>${isAsking ? "Keep this task" : "Cancel task"}</button>`;
}

/** @param {Pick<Route, "params"> & { job: number, index: number, pace: Pace, canChange: boolean }} props */
export function TaskPanel({ job, index, params, pace, canChange }) {
  /** @type {Live<Task>} */
  const live = useLive(`/jobs/${job}/tasks/${index}`, pace);
  const task = live.data;
  /** @type {Live<Why>} */
  const why = useLive(task ? `/jobs/${job}/tasks/${index}/why` : null, {
    every: task?.state === "waiting" ? 1000 : 10_000,
    version: `${task?.state} ${task?.attempts.length}`,
  });
  // The task's state is left out above another attempt than the deciding one, as it would be taken for that one's.
  const asked = task?.attempts[(whole(params.attempt) ?? 0) - 1];
  const isOther = task && asked && asked !== decidingAttempt(task);
  const state =
    task &&
    (isOther
      ? html`<span class="quiet">attempt ${params.attempt}</span><${State} state=${stateOf(task, asked)} />`
      : html`<${State} state=${task.state} />`);
  const isOpen = canChange && (task?.state === "waiting" || task?.state === "running");
  const tools = html`${isOpen && html`<${CancelTask} job=${job} index=${index} />`}${state}`;
  return html`<${Card} id="task" title=${task?.name ?? "Task"} tools=${tools}>
    ${
      task
        ? html`<${Attempts} job=${job} task=${task} params=${params} />${!isOther && why.data?.state === task.state && html`<${Reason} why=${why.data} />`}`
        : live.error?.status === 404
          ? html`<p class="empty quiet">The job has no such task.</p>`
          : html`<${Pending} live=${live} />`
    }
  <//>`;
}
