// Keeping each panel's result in sync with the state, one request at a time.

import { getElement } from "./dom.js";
import { accessToken } from "./state.js";

const DEBOUNCE_MS = 300;

export async function postJson(endpoint, body, signal) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, signal };
  try {
    const response = await fetch(`/api/${endpoint}?token=${accessToken}`, options);
    return response.ok ? { result: await response.json() } : { error: await response.text() };
  } catch {
    return { error: "the explorer does not respond; check that it is still running in its terminal" };
  }
}

// Whether the JSON request `body`, which may be null, contains `query`.
export const hasQuery = (body, query) => JSON.stringify(JSON.parse(body)?.query) === JSON.stringify(query);

// `buildRequest` returns the request for the current state, or null if none is needed. `renderResult` receives its
// result, or null after an error or without a request.
export class Panel {
  renderedBody = null;
  result = null;
  error = null;

  constructor({ name, title, buildRequest, renderResult }) {
    Object.assign(this, { name, title, buildRequest, renderResult });
  }

  get requestBody() {
    return JSON.stringify(this.buildRequest());
  }

  get isStale() {
    return this.renderedBody !== this.requestBody;
  }

  setResponse(body, { result = null, error = null }) {
    Object.assign(this, { renderedBody: body, result, error });
    this.renderResult(result);
  }
}

// Updates `panels` in order. While only the edit changes, the first panel is neither debounced nor aborted.
export class RequestQueue {
  #activeRequest = null;
  #debounceTimer = null;

  constructor(panels, renderPage) {
    Object.assign(this, { panels, renderPage });
  }

  get errors() {
    const failedPanels = this.panels.filter((panel) => panel.error && !panel.isStale);
    return [...Map.groupBy(failedPanels, (panel) => panel.error)].map(([error, panels]) =>
      panels.length === 1 ? `No ${panels[0].title}: ${error}` : error);
  }

  handleStateChange() {
    if (this.#activeRequest && this.#isObsolete(this.#activeRequest)) this.#activeRequest.controller.abort();
    clearTimeout(this.#debounceTimer);
    this.#debounceTimer = setTimeout(() => this.#flushRequests(), DEBOUNCE_MS);
    this.#sendNextRequest();
  }

  retryFailedPanels() {
    for (const panel of this.panels) {
      if (panel.error) panel.renderedBody = null;
    }
    this.#flushRequests();
  }

  #findStalePanel() {
    return this.panels.find((panel) => panel.isStale);
  }

  // Whether `panel` is the first one, and `body` differs from its current request in the edit at most.
  #isLiveUpdate(panel, body) {
    return panel === this.panels[0] && hasQuery(body, panel.buildRequest().query);
  }

  #isObsolete({ panel, body }) {
    if (this.#isLiveUpdate(panel, body)) return false;
    return panel !== this.#findStalePanel() || body !== panel.requestBody;
  }

  #flushRequests() {
    clearTimeout(this.#debounceTimer);
    this.#debounceTimer = null;
    this.#sendNextRequest();
  }

  async #sendNextRequest() {
    for (const panel of this.panels) {
      if (panel.isStale && panel.buildRequest() === null) panel.setResponse(panel.requestBody, {});
    }
    const panel = this.#findStalePanel();
    for (const { name, isStale } of this.panels) getElement(name).ariaBusy = isStale;
    getElement("busy").textContent = panel ? `Computing the ${panel.title}…` : "";
    this.renderPage();
    if (this.#activeRequest || !panel) return;
    if (this.#debounceTimer !== null && !this.#isLiveUpdate(panel, panel.renderedBody)) return;
    const body = panel.requestBody;
    const controller = new AbortController();
    this.#activeRequest = { panel, body, controller };
    const response = await postJson(panel.name, body, controller.signal);
    this.#activeRequest = null;
    if (!controller.signal.aborted) panel.setResponse(body, response);
    this.#sendNextRequest();
  }
}
