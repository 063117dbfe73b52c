// One task: why it waits or went where it did, its attempts, and its log.

import { ask, SELDOM, useLive } from "./api.js";
import { bytes, duration, sentence, visible } from "./format.js";
import { html, useLayoutEffect, useRef, useState } from "./lib.js";
import { Card, Pending, State, Switch, Table } from "./parts.js";
import { link, whole } from "./route.js";

/** @import { Live } from "./api.js" */
/** @import { Pace } from "./job.js" */
/** @import { Route } from "./route.js" */
/** @import { Attempt, Task, Why } from "api" */

const TAIL_BYTES = 64 * 1024;

/** @param {Task} task */
export function decidingAttempt(task) {
  return task.attempts[(task.deciding_attempt ?? 0) - 1];
}

/** Brings the panel into view, once the address has changed, and again once it has filled. */
export function showTask() {
  for (const wait of [50, 500])
    setTimeout(() => document.getElementById("task")?.scrollIntoView({ block: "nearest" }), wait);
}

/** @param {{ why: Why }} props */
function Reason({ why }) {
  const rows = why.candidates.map((one) => {
    const times = [one.wait_ms, one.transfer_ms, one.runtime_ms, one.wait_ms + one.transfer_ms + one.runtime_ms];
    return html`<tr><td>${one.host}${one.avoided && html`<span class="quiet"> avoided</span>`}</td>${times.map((ms) => html`<td class="number">${duration(ms)}</td>`)}</tr>`;
  });
  return html`
    <p id="why">${why.reason} ${why.start_in_ms !== null && `It should start in about ${duration(why.start_in_ms)}.`}</p>
    ${rows.length > 0 && html`<${Table} titles=${["Candidate", ">Wait", ">Transfer", ">Run", ">Finish"]}>${rows}<//>`}
    ${why.corrections.map((text) => html`<p class="quiet">${sentence(text)}</p>`)}`;
}

/** @param {{ path: string, name: string }} props */
function Download({ path, name }) {
  const [error, setError] = useState("");
  const save = async () => {
    const href = URL.createObjectURL(await (await ask(path)).blob());
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  return html`<button type="button" title=${error} onClick=${() =>
    save().then(
      () => setError(""),
      (failure) => setError(failure.message),
    )}>
    ${error ? "Failed; try again" : "Download"}
  </button>`;
}

/** @param {{ path: string, isRunning: boolean, written: number | null }} props */
function Log({ path, isRunning, written }) {
  /** @type {Live<string>} */
  const live = useLive(`${path}&tail=${TAIL_BYTES}`, { every: isRunning ? 1000 : SELDOM, isLog: true });
  // While it is scrolled up, it holds still.
  const [box, [held, setHeld]] = [
    useRef(/** @type {HTMLElement | null} */ (null)),
    useState(/** @type {string | undefined} */ (undefined)),
  ];
  const [data, error] = [held ?? live.data, live.error];
  useLayoutEffect(() => {
    if (box.current && held === undefined) box.current.scrollTop = box.current.scrollHeight;
  }, [data]);
  /** @param {{ currentTarget: HTMLElement }} event */
  const onScroll = ({ currentTarget: { scrollTop, clientHeight, scrollHeight } }) =>
    setHeld(scrollTop + clientHeight > scrollHeight - 8 ? undefined : data);
  const text = data?.replace(/\r\n?/g, "\n").replace(/[^\n\t]+/g, visible);
  const isCut = new Blob([data ?? ""]).size >= TAIL_BYTES;
  const stand =
    data === undefined
      ? ""
      : isRunning
        ? "Nothing yet."
        : written
          ? "The log is no longer kept."
          : "Nothing was written.";
  return html`
    ${error && html`<p class="notice">${sentence(error.message)}</p>`}
    <pre class="log" ref=${box} tabindex="0" role="group" aria-label="Log" onScroll=${onScroll}>${text || html`<span class="quiet">${stand}</span>`}</pre>
    ${held !== undefined && held !== live.data && html`<p class="quiet">There is more. Scroll to the end to follow it.</p>`}
    ${isCut && html`<p class="quiet">This is the last ${bytes(TAIL_BYTES)}. Download has it all.</p>`}`;
}

/** @param {Pick<Route, "params"> & { job: number, task: Task }} props */
function Attempts({ job, task, params }) {
  const asked = whole(params.attempt) ?? 0;
  const number = task.attempts[asked - 1] ? asked : (task.deciding_attempt ?? 0);
  const attempt = task.attempts[number - 1];
  if (!attempt) return null;
  const usual =
    attempt.stderr_bytes && (attempt.outcome !== "succeeded" || !attempt.stdout_bytes) ? "stderr" : "stdout";
  const stream = params.stream === "stdout" || params.stream === "stderr" ? params.stream : usual;
  const streams = Object.entries({ stdout: attempt.stdout_bytes, stderr: attempt.stderr_bytes });
  const path = `/jobs/${job}/tasks/${task.index}/logs?attempt=${number}&stream=${stream}`;
  const rows = task.attempts.map(
    (one, index) => html`<tr class=${index + 1 === number && task.attempts.length > 1 ? "chosen" : ""}>
      <td><a href=${link({ task: task.index, attempt: index + 1 })}>${index + 1}, on ${one.host}</a></td>
      <td><${State} state=${one.outcome ?? (one.frozen ? "frozen" : "running")} /></td>
      <td>${one.class}</td>
      <td class="number">${duration(one.actual.runtime_ms)}</td>
      <td class="number">${one.peak_mem_bytes ? bytes(one.peak_mem_bytes) : ""}</td>
    </tr>`,
  );
  const cause = task.cause ?? attempt.cause;
  return html`
    ${cause && html`<p class="notice ${task.state === "failed" ? "bad" : ""}">${sentence(cause)}</p>`}
    <div class="spread">
      <${Switch} label="Stream" name="stream" value=${stream} choices=${streams.map(([name, size]) => [name, size ? `${name} ${bytes(size)}` : name])} />
      <${Download} path=${path} name="job-${job}-task-${task.index}-${stream}.txt" />
    </div>
    <${Log} key=${path} path=${path} isRunning=${attempt.outcome === null} written=${attempt[`${stream}_bytes`]} />
    <${Table} titles=${["Attempt", "Outcome", "Class", ">Run", ">Peak memory"]}>${rows}<//>`;
}

/** @param {Pick<Route, "params"> & { job: number, index: number, pace: Pace }} props */
export function TaskPanel({ job, index, params, pace }) {
  /** @type {Live<Task>} */
  const live = useLive(`/jobs/${job}/tasks/${index}`, pace);
  const task = live.data;
  /** @type {Live<Why>} */
  const { data: why } = useLive(task ? `/jobs/${job}/tasks/${index}/why` : null, {
    every: task?.state === "waiting" ? 1000 : 10_000,
    version: `${task?.state} ${task?.attempts.length}`,
  });
  return html`<${Card} id="task" title=${task?.name ?? "Task"} tools=${task && html`<${State} state=${task.state} />`}>
    ${
      task
        ? html`<${Attempts} job=${job} task=${task} params=${params} />${why && html`<${Reason} why=${why} />`}`
        : live.error?.status === 404
          ? html`<p class="empty quiet">The job has no such task.</p>`
          : html`<${Pending} live=${live} />`
    }
  <//>`;
}
