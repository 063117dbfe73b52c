// The list of jobs.

import { useLive } from "./api.js";
import { duration, moment, number } from "./format.js";
import { html } from "./lib.js";
import { Empty, Pending, Progress, State, Switch, Table, useTitle } from "./parts.js";
import { link, oneOf, query, whole } from "./route.js";

/** @import { Live } from "./api.js" */
/** @import { Route } from "./route.js" */
/** @import { Job } from "api" */

export const FIRST_JOB = "apollo run --each i=1-40 -c 'sleep $((i % 3 + 1))'";
const SHOWN = 25;
const STATES = {
  "": "All",
  pending: "Pending",
  running: "Running",
  succeeded: "Succeeded",
  failed: "Failed",
  cancelled: "Cancelled",
};

/** @param {{ jobs: Job[], isBrief?: boolean }} props */
export function JobTable({ jobs, isBrief }) {
  const titles = [
    ">Id",
    "Name",
    "State",
    "Progress",
    ">Done",
    ">Left",
    ...(isBrief ? [] : [">Time", "Group", "Submitted"]),
  ];
  /** @param {Job} job */
  const row = (job) => html`<tr key=${job.id}>
    <td class="number quiet">${job.id}</td>
    <td class="name"><a href="#/jobs/${job.id}" title=${job.name}>${job.name || `job ${job.id}`}</a></td>
    <td><${State} state=${job.state} /></td>
    <td class="use"><${Progress} tasks=${job.tasks} /></td>
    <td class="number">${number(job.tasks.succeeded)} / ${number(job.tasks.total)}</td>
    <td class="number">${job.time_left_ms === null ? "" : duration(job.time_left_ms)}</td>
    ${!isBrief && html`<td class="number">${duration(job.elapsed_ms)}</td><td>${job.group}</td><td>${moment(job.submitted_at)}</td>`}
  </tr>`;
  return html`<${Table} titles=${titles}>${jobs.map(row)}<//>`;
}

/** @param {Pick<Route, "params">} props */
export function JobsPage({ params }) {
  useTitle("Jobs");
  const [state, before] = [oneOf(params.state, STATES), whole(params.before)];
  /** @type {Live<Job[]>} */
  const live = useLive(`/jobs${query({ state, before, limit: SHOWN })}`);
  const jobs = live.data;
  return html`
    <header class="heading">
      <h1>Jobs</h1>
      <${Switch} label="State" name="state" value=${state} clears="before" choices=${Object.entries(STATES)} />
    </header>
    <section class="card">
      ${
        !jobs
          ? html`<${Pending} live=${live} />`
          : jobs.length
            ? html`<${JobTable} jobs=${jobs} />`
            : state || before
              ? html`<${Empty} title="No job matches"><a href="#/jobs">Show all jobs</a><//>`
              : html`<${Empty} title="No jobs yet" command=${FIRST_JOB}>Submit one from any host, and watch it here:<//>`
      }
      ${
        (before || live.hasNext) &&
        html`<nav class="pager" aria-label="Pages of jobs">
        ${before && html`<a class="button" href=${link({ before: null })}>Newest</a>`}
        ${live.hasNext && html`<a class="button" href=${link({ before: jobs?.at(-1)?.id })}>Older</a>`}
      </nav>`
      }
    </section>`;
}
