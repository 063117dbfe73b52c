// A table of the services that are running, with their replicas.

import { Card, State, Table } from "../components/parts.js";
import { useLive } from "../core/api.js";
import { number, sentence } from "../core/format.js";
import { html } from "../core/lib.js";

/** @import { Live } from "../core/api.js" */
/** @import { Replica, Service } from "api" */

const EVERY_MS = 2000;
/** Of each service. Those that are not ready come first. */
const REPLICAS_SHOWN = 8;

/** @param {{ service: Service }} props */
function Rows({ service: { job, job_name: jobName, name, wanted, ready, trouble, replicas } }) {
  const shown = replicas.toSorted((a, b) => Number(a.state === "ready") - Number(b.state === "ready"));
  const hidden = shown.splice(REPLICAS_SHOWN).length;
  const head = html`<td class="name"><a href="#/jobs/${job}" title="Job ${job}: ${jobName}">${name}</a></td>
    <td class="number">${number(ready)} of ${number(wanted)}</td>`;
  /** @param {Replica} replica @param {number} index */
  const row = (replica, index) => html`<tr key=${replica.task}>
    ${index ? html`<td colspan="2"></td>` : head}
    <td class="name"><a href="#/jobs/${job}?task=${replica.index}&at=task">${replica.task}</a></td>
    <td><${State} state=${replica.state} /></td>
    <td>${replica.host}</td>
    <td>${replica.address}</td>
    ${[replica.version, replica.restarts].map((amount) => html`<td class="number">${number(amount)}</td>`)}
  </tr>`;
  return html`
    ${shown.length ? shown.map(row) : html`<tr>${head}<td colspan="6"></td></tr>`}
    ${hidden > 0 && html`<tr><td colspan="2"></td><td colspan="6" class="quiet">and ${number(hidden)} more</td></tr>`}
    ${trouble && html`<tr><td colspan="8" class="holdup"><p class="notice bad">${sentence(`The newest version of ${name} was given up: ${trouble}`)}</p></td></tr>`}`;
}

/** @param {{ job?: number }} props With a job, only the services of that one. */
export function Services({ job }) {
  /** @type {Live<Service[]>} */
  const { data } = useLive("/services", { every: EVERY_MS });
  const services = data?.filter((service) => job === undefined || service.job === job);
  if (!services?.length) return null;
  return html`<${Card} title="Services" id="services">
    <${Table} titles=${["Service", ">Ready", "Replica", "State", "Host", "Address", ">Version", ">Restarts"]}>
      ${services.map((service) => html`<${Rows} key=${`${service.job} ${service.name}`} service=${service} />`)}
    <//>
  <//>`;
}
