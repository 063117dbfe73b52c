// A job's page.

import { Empty, JobLinks, Pending, Progress, State, Tile, tally, useTitle } from "../components/parts.js";
import { ask, refresh, trouble, useLive } from "../core/api.js";
import { count, duration, forecast, moment, number, percent, sentence } from "../core/format.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../core/lib.js";
import { link, query, whole } from "../core/route.js";
import { useStore } from "../core/store.js";
import { Graph } from "./job/graph.js";
import { Tasks } from "./job/tasks.js";
import { TimelineCard } from "./job/timeline.js";
import { UpdateDialog } from "./job/update.js";
import { Services } from "./services.js";

/** @import { Live, Refusal } from "../core/api.js" */
/** @import { Pace } from "./job/task.js" */
/** @import { Route } from "../core/route.js" */
/** @import { GraphNode, Job, Timeline } from "api" */

/** A job with more tasks than this is polled less often: its drawings hardly change in a second, and cost more. */
const MANY_TASKS = 1000;
/** How long a button's failure to reach the daemon stays on the page once the daemon answers again. */
const FAILURE_SHOWN_MS = 5000;
/** A job that should start within this time is starting, and is shown no start. */
const AT_ONCE_MS = 1000;
const BASES = { measured: "by finished tasks", history: "by earlier runs", hint: "by estimates", guess: "a guess" };

/** @param {{ job: number, onClose: () => void, onConfirm: () => void }} props */
function CancelDialog({ job, onClose, onConfirm }) {
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useLayoutEffect(() => dialog.current?.showModal(), []);
  const confirm = () => {
    dialog.current?.close();
    onConfirm();
  };
  return html`<dialog ref=${dialog} aria-labelledby="question" onClose=${onClose}>
    <h2 id="question">Cancel job ${job}?</h2>
    <p>Its running tasks are stopped. What has succeeded is kept, and Retry runs the rest.</p>
    <div class="tools">
      <button type="button" onClick=${() => dialog.current?.close()}>Keep it running</button>
      <button type="button" class="danger" onClick=${confirm}>Yes, cancel it</button>
    </div>
  </dialog>`;
}

/**
 * Each button keeps its place, so that a second click cannot land on the other.
 * @param {{ job: Job }} props
 */
function Actions({ job }) {
  const [isChanging, setChanging] = useState(false);
  const [error, setError] = useState(/** @type {Refusal | null} */ (null));
  const [[isBusy, setBusy], [isAsking, setAsking]] = [useState(false), useState(false)];
  // Whatever was asked or refused was about the job as it stood before.
  useLayoutEffect(() => {
    setError(null);
    setBusy(false);
    setAsking(false);
  }, [job.ended_at]);
  const latest = useRef(job);
  latest.current = job;
  const isTroubled = useStore(trouble) !== "";
  useEffect(() => {
    if (!error || error.status === 409 || isTroubled) return;
    const timer = setTimeout(() => setError(null), FAILURE_SHOWN_MS);
    return () => clearTimeout(timer);
  }, [error, isTroubled]);
  /** @param {"cancel" | "retry" | "hold" | "release"} action */
  const act = async (action) => {
    setBusy(true);
    setError(null);
    await ask(`/jobs/${job.id}/${action}`, { method: "POST" }).catch((refusal) => {
      if (latest.current.ended_at === job.ended_at) setError(refusal);
      setBusy(false);
    });
    if (action === "hold" || action === "release") setBusy(false);
    refresh();
  };
  const canCancel = !isBusy && job.ended_at === null;
  const canRetry = !isBusy && job.ended_at !== null && job.state !== "succeeded";
  return html`
    ${error && html`<p class="notice bad" role="alert">${sentence(error.message)}</p>`}
    <button type="button" aria-disabled=${job.state === "succeeded"} onClick=${() => setChanging(job.state !== "succeeded")}>Change</button>
    <button type="button" aria-disabled=${!canCancel || job.held} onClick=${() => canCancel && !job.held && act("hold")}>Hold</button>
    <button type="button" class=${job.held ? "primary" : ""} aria-disabled=${!job.held} onClick=${() => job.held && act("release")}>Release</button>
    ${isChanging && html`<${UpdateDialog} job=${job.id} onClose=${() => setChanging(false)} />`}
    <button type="button" class=${canRetry ? "primary" : ""} aria-disabled=${!canRetry} onClick=${() => canRetry && act("retry")}>Retry</button>
    <button type="button" class=${canCancel ? "danger" : ""} aria-disabled=${!canCancel} onClick=${() => setAsking(canCancel)}>Cancel job</button>
    ${isAsking && html`<${CancelDialog} job=${job.id} onClose=${() => setAsking(false)} onConfirm=${() => act("cancel")} />`}`;
}

/** @param {{ job: Job }} props */
function Notices({ job }) {
  const { failed } = job.tasks;
  const waits = [
    job.cause && sentence(job.cause),
    job.ended_at === null && job.after.length > 0 && html`It waits for <${JobLinks} ids=${job.after} />.`,
    job.held &&
      (job.held_until
        ? `It starts no task before ${moment(job.held_until)}.`
        : "It is held, and starts no task until it is released."),
    job.single_copy && sentence(`some results have only one copy: ${job.single_copy}`),
    job.lacks_tokens && `Some tasks wait for the quota of group ${job.group}.`,
    job.lacks_host && "No host that is up could run some of its tasks. Pick a waiting one to see what it lacks.",
    job.awaited_host && `Some tasks wait for host ${job.awaited_host}, which is out of reach.`,
    job.frozen > 0 && `Frozen until regular tasks leave room: ${count(job.frozen, "task")}.`,
  ];
  return html`
    ${failed > 0 && html`<p class="notice bad">${count(failed, "task")} failed. <a href=${link({ state: "failed", node: null, host: null, search: null, offset: null, task: null, attempt: null, at: "task" })}>See why</a></p>`}
    ${waits.map((text) => text && html`<p class="notice">${text}</p>`)}`;
}

/** @type {(low: number | null, high: number | null) => string} */
const range = (low, high) => `${duration(low ?? 0)} to ${duration(high ?? 0)}`;

/** @param {{ job: Job }} props */
function ForecastTiles({ job }) {
  const { basis, start_in_ms: start, time_left_ms: left, predicted_end_at: end } = job;
  return html`
    ${
      start !== null &&
      start >= AT_ONCE_MS &&
      html`<${Tile} label="Starts in" value=${forecast(start, basis)}>${range(job.start_in_low_ms, job.start_in_high_ms)}<//>`
    }
    ${
      left === null || !end || !basis
        ? html`<${Tile} label="Time left" value=${null}>no forecast now<//>`
        : html`<${Tile} label="Time left, ${BASES[basis]}" value=${forecast(left, basis)}>
            ${range(job.time_left_low_ms, job.time_left_high_ms)}, until about ${moment(end)}
          <//>`
    }`;
}

/** @param {{ job: Job }} props */
function Tiles({ job }) {
  const { tasks, ended_at: ended } = job;
  return html`<div class="tiles">
    <${Tile} label="${number(tasks.succeeded)} of ${count(tasks.total, "task")} succeeded" kind="wide"
      value=${percent(Math.floor((100 * tasks.succeeded) / tasks.total) / 100)}>
      <${Progress} of=${job} />${tally(tasks, job.reused)}
    <//>
    <${Tile} label="Time" value=${duration(job.elapsed_ms)}>from ${moment(job.submitted_at)}${job.user && `, by ${job.user}`}<//>
    ${ended ? html`<${Tile} label="Ended" value=${moment(ended)} />` : html`<${ForecastTiles} job=${job} />`}
    <${Tile} label="Group" value=${job.group}>managed on ${job.manager}<//>
  </div>`;
}

/** @param {Pick<Route, "params"> & { job: Job, canChange: boolean }} props */
function Details({ job, params, canChange }) {
  /** @type {Pace} */
  const pace = {
    every: job.ended_at !== null ? 5000 : job.tasks.total > MANY_TASKS ? 2000 : 1000,
    version: `${job.state} ${job.ended_at}`,
  };
  const [from, to] = [whole(params.from) ?? 0, whole(params.to)];
  const view = { offset: whole(params.hosts), ...(to && to > from && { from_ms: from, to_ms: to }) };
  /** @type {Live<GraphNode[]>} */
  const graph = useLive(`/jobs/${job.id}/graph`, pace);
  /** @type {Live<Timeline>} */
  const timeline = useLive(`/jobs/${job.id}/timeline${query(view)}`, pace);
  return html`
    <${Graph} live=${graph} critical=${timeline.data?.critical_path.edges ?? []} chosen=${whole(params.node)} basis=${job.basis} />
    <${TimelineCard} live=${timeline} params=${params} job=${job} />
    <${Tasks} job=${job} nodes=${graph.data ?? []} params=${params} pace=${pace} canChange=${canChange} />`;
}

/** @param {Pick<Route, "params"> & { id: string, canChange: boolean }} props */
export function JobPage({ id, params, canChange }) {
  /** @type {Live<Job>} */
  const live = useLive(`/jobs/${id}`);
  const job = live.data;
  useTitle(job ? `${job.name} (${job.state})` : `Job ${id}`);
  if (live.error?.status === 404) {
    return html`<${Empty} title="There is no job ${id}">It was never submitted, or is past its retention. <a href="#/jobs">Show all jobs</a><//>`;
  }
  if (!job) return html`<${Pending} live=${live} />`;
  return html`
    <header class="heading">
      <h1 title=${job.name}><span class="quiet">Job ${job.id}</span> ${job.name}</h1>
      <${State} state=${job.state} />
      <div class="tools">
        <a class="button" href="#/accuracy?job=${job.id}">Accuracy</a>
        ${canChange && html`<${Actions} job=${job} />`}
      </div>
    </header>
    <${Notices} job=${job} />
    ${job.software.map((software) => html`<p class="quiet">With ${software}</p>`)}
    <${Tiles} job=${job} />
    ${job.ended_at === null && html`<${Services} job=${job.id} />`}
    <${Details} job=${job} params=${params} canChange=${canChange} />`;
}
