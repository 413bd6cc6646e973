// Entry point: a state change renders the page, and queues requests for the stale panels.

import { renderControls } from "./controls.js";
import { addListener, getElement, setText } from "./dom.js";
import { attentionPanel, circuitPanel, lensPanel } from "./head_details.js";
import { heatmapPanel, renderHeatmap } from "./heatmap.js";
import { nextTokenPanel, renderReplies, repliesPanel } from "./replies.js";
import { RequestQueue } from "./requests.js";
import { renderSources, sourcesPanel } from "./sources.js";
import { addStateListener, notice } from "./state.js";

const panels = [nextTokenPanel, repliesPanel, heatmapPanel, lensPanel, attentionPanel, circuitPanel, sourcesPanel];
const queue = new RequestQueue(panels, renderPage);

function renderPage() {
  renderControls();
  renderReplies();
  renderSources();
  renderHeatmap();
  const messages = [notice, ...queue.errors].filter(Boolean).map((text) => text[0].toUpperCase() + text.slice(1));
  setText(getElement("message"), messages.join("\n"));
  getElement("message").hidden = !messages.length;
}

addStateListener(() => queue.handleStateChange());
addListener("query-form", "submit", (event) => {
  event.preventDefault();
  queue.retryFailedPanels();
});
addEventListener("pageshow", () => queue.retryFailedPanels());
