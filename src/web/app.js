// The frame around the pages, and logging in.

import { Empty, Pending, useTitle } from "./components/parts.js";
import { refusedToken, trouble, useLive } from "./core/api.js";
import { sentence } from "./core/format.js";
import { html, render, useLayoutEffect, useRef } from "./core/lib.js";
import { route } from "./core/route.js";
import { AccuracyPage } from "./pages/accuracy.js";
import { ClusterPage } from "./pages/cluster.js";
import { JobPage } from "./pages/job.js";
import { JobsPage } from "./pages/jobs.js";
import { UsagePage } from "./pages/usage.js";
import "./core/scroll.js";
import { offeredToken, paused, Store, switchTheme, theme, token, useStore } from "./core/store.js";

/** @import { Live } from "./core/api.js" */
/** @import { Route } from "./core/route.js" */
/** @import { Session } from "api" */

const PAGES = { "/": "Cluster", "/jobs": "Jobs", "/usage": "Usage", "/accuracy": "Accuracy" };

/** The last link or token that was tried was no good. */
const wasOfferRefused = new Store(false);
token.listen(() => wasOfferRefused.set(false));

/** @param {{ offered: string }} props */
function Trial({ offered }) {
  /** @type {Live<Session>} */
  const live = useLive("/session", { always: true, as: offered });
  useLayoutEffect(() => {
    if (!live.data && live.error?.status !== 401) return;
    if (live.data) {
      token.set(live.data.token);
      refusedToken.set("");
    }
    wasOfferRefused.set(!live.data);
    offeredToken.set("");
  }, [live]);
  return html`<${Trouble} /><main><${Pending} live=${live} /></main>`;
}

function BadLink() {
  return (
    useStore(wasOfferRefused) &&
    html`<p class="notice spread" role="alert">
      That link's token is not good here, so your earlier login is used.
      <button type="button" class="plain" onClick=${() => wasOfferRefused.set(false)}>Dismiss</button>
    </p>`
  );
}

/** @param {{ wasRefused: boolean }} props */
function Login({ wasRefused }) {
  useTitle("Log in");
  /** @param {SubmitEvent & { currentTarget: HTMLFormElement }} event */
  const onSubmit = (event) => {
    event.preventDefault();
    const typed = String(new FormData(event.currentTarget).get("token")).trim();
    offeredToken.set(/token=(\w+)/.exec(typed)?.[1] ?? typed);
  };
  return html`<main class="login">
    <img src="icon.svg" alt="" width="44" height="44" />
    <h1>Log in to Apollo</h1>
    ${wasRefused && html`<p class="notice bad" role="alert">That token is not good here. The daemon may have restarted, or the link may have been revoked or be another host's.</p>`}
    <p>Run this on the host that serves this page, and open the link that it prints:</p>
    <code>apollo dashboard</code>
    <form onSubmit=${onSubmit}>
      <input name="token" type="password" required autocomplete="off" aria-label="Link or token" placeholder="Or paste the link here" />
      <button type="submit">Log in</button>
    </form>
  </main>`;
}

/** @param {Route & { canChange: boolean }} props */
function Page({ path, params, canChange }) {
  const job = /^\/jobs\/(\d{1,15})$/.exec(path)?.[1];
  if (job) return html`<${JobPage} key=${job} id=${job} params=${params} canChange=${canChange} />`;
  if (path === "/") return html`<${ClusterPage} params=${params} />`;
  if (path === "/jobs") return html`<${JobsPage} params=${params} />`;
  if (path === "/usage") return html`<${UsagePage} params=${params} />`;
  if (path === "/accuracy") return html`<${AccuracyPage} key=${params.job} params=${params} />`;
  return html`<${Empty} title="There is no such page">Start again from <a href="#/">the cluster</a>.<//>`;
}

function Status() {
  const [isPaused, message] = [useStore(paused), useStore(trouble)];
  const [kind, text] = isPaused ? ["waiting", "Paused"] : message ? ["failed", "Out of date"] : ["succeeded", "Live"];
  return html`<button type="button" class="plain" title=${isPaused ? "Resume updates" : "Pause updates"} onClick=${() => paused.set(!isPaused)}>
    <i class="dot ${kind}" />${text}
  </button>`;
}

function Trouble() {
  const message = useStore(trouble);
  return html`<div role="status" class="trouble">
    ${message && html`<p class="notice bad">${sentence(message)} What is shown may be out of date.</p>`}
  </div>`;
}

function Frame() {
  const { path, params } = useStore(route);
  /** @type {Live<Session>} */
  const { data: session } = useLive("/session", { every: 20_000, always: true, version: useStore(token) });
  useLayoutEffect(() => session && token.set(session.token), [session]);
  const [main, shownPath] = [useRef(/** @type {HTMLElement | null} */ (null)), useRef(path)];
  useLayoutEffect(() => {
    if (shownPath.current === path) return;
    shownPath.current = path;
    wasOfferRefused.set(false);
    main.current?.focus({ preventScroll: true });
  }, [path]);
  /** @param {string} page */
  const isAt = (page) => path === page || path.startsWith(`${page}/`);
  return html`
    <header class="top">
      <button type="button" class="skip" onClick=${() => main.current?.focus()}>Skip to the page</button>
      <a class="brand" href="#/"><img src="icon.svg" alt="" width="20" height="20" />Apollo</a>
      <nav aria-label="Pages">
        ${Object.entries(PAGES).map(([page, name]) => html`<a href="#${page}" aria-current=${isAt(page) && "page"}>${name}</a>`)}
      </nav>
      <span class="quiet from">${session && `seen from ${session.host}${session.read_only ? ", read-only" : ""}`}</span>
      <${Status} />
      <button type="button" class="plain" onClick=${switchTheme}>${useStore(theme) === "dark" ? "Light" : "Dark"} theme</button>
      <button type="button" class="plain" onClick=${() => token.set("")}>Log out</button>
    </header>
    <${Trouble} />
    <main ref=${main} tabindex="-1"><${BadLink} /><${Page} path=${path} params=${params} canChange=${session?.read_only === false} /></main>
    <footer class="quiet">
      Apollo ${session?.version} · <a href="api/v1/openapi.json">API</a> · <a href="vendor/LICENCES.txt">Licences</a>
    </footer>`;
}

function App() {
  const [given, refused] = [useStore(token), useStore(refusedToken)];
  const [offered, wasRefused] = [useStore(offeredToken), useStore(wasOfferRefused)];
  if (offered) return html`<${Trial} key=${offered} offered=${offered} />`;
  return given && given !== refused ? html`<${Frame} />` : html`<${Login} wasRefused=${wasRefused || given !== ""} />`;
}

addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && !(event.target instanceof HTMLInputElement) && search instanceof HTMLElement) {
    event.preventDefault();
    search.focus();
  }
});
// The first click of a double one may have put another control under the pointer.
let firstClicked = /** @type {unknown} */ (null);
addEventListener(
  "click",
  (event) => {
    const control = event.target instanceof Element && event.target.closest("a, button");
    if (event.detail < 2) firstClicked = control;
    else if (control && control !== firstClicked) {
      event.preventDefault();
      event.stopPropagation();
    }
  },
  { capture: true },
);
document.body.replaceChildren();
render(html`<${App} />`, document.body);
