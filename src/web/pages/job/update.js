// The dialog that changes a job's priority, or what its steps ask for.

import { ask, refresh, useLive } from "../../core/api.js";
import { sentence } from "../../core/format.js";
import { html, useLayoutEffect, useRef, useState } from "../../core/lib.js";

/** @import { Live } from "../../core/api.js" */
/** @import { GraphNode } from "api" */

const KEYS = [
  ["cpus", "CPUs", "2"],
  ["mem", "Memory", "8G, or none"],
  ["timeout", "Timeout", "2h, or none"],
  ["retries", "Retries", "1"],
  ["max_parallel", "Most at once", "10, or none"],
];

/** @param {FormData} form */
function changeIn(form) {
  /** @param {string} name */
  const text = (name) => String(form.get(name) ?? "").trim();
  /** @param {string} name */
  const value = (name) => (/^-?\d+$/.test(text(name)) ? Number(text(name)) : text(name));
  const keys = Object.fromEntries(KEYS.filter(([key = ""]) => text(key)).map(([key = ""]) => [key, value(key)]));
  const steps = text("step") && Object.keys(keys).length ? [text("step")] : [];
  return { keys, steps, ...(text("priority") && { priority: value("priority") }) };
}

/** @param {{ job: number, onClose: () => void }} props */
export function UpdateDialog({ job, onClose }) {
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  const [error, setError] = useState("");
  /** @type {Live<GraphNode[]>} */
  const graph = useLive(`/jobs/${job}/graph`, { every: 60_000 });
  useLayoutEffect(() => dialog.current?.showModal(), []);
  /** @param {SubmitEvent} event */
  const send = async (event) => {
    event.preventDefault();
    const body = JSON.stringify(changeIn(new FormData(/** @type {HTMLFormElement} */ (event.target))));
    await ask(`/jobs/${job}/update`, { method: "POST", body }).then(
      () => dialog.current?.close(),
      (refusal) => setError(refusal.message),
    );
    refresh();
  };
  return html`<dialog ref=${dialog} aria-labelledby="question" onClose=${onClose}>
    <h2 id="question">Change job ${job}</h2>
    <p class="quiet">An empty field stays as it is. Only a timeout holds for tasks that are running.</p>
    <form class="fields" onSubmit=${send}>
      <label>Priority <input name="priority" type="number" placeholder="Higher goes first" /></label>
      <label>Step <input name="step" list="steps" placeholder="All steps" /></label>
      <datalist id="steps">${graph.data?.map((node) => html`<option value=${node.name} />`)}</datalist>
      ${KEYS.map(([name, label, example]) => html`<label>${label} <input name=${name} placeholder=${example} /></label>`)}
      ${error && html`<p class="notice bad" role="alert">${sentence(error)}</p>`}
      <div class="tools">
        <button type="button" onClick=${() => dialog.current?.close()}>Leave it</button>
        <button type="submit" class="primary">Change it</button>
      </div>
    </form>
  </dialog>`;
}
