// The sources of the sentence that holds the selected word, highlighted in the prompt's documents.

import { createElement, createToken, formatPercent, getElement, setChildren, setIntensity } from "./dom.js";
import { Panel } from "./requests.js";
import { buildEditSpec, buildPromptQuery, state } from "./state.js";

const MAX_NAMED_HEADS = 8;
const NO_SOURCES_TEXT = "None: the reply has no sentence, or no documents were found. Put them between <document> and </document>.";

// The first of `parts` with the largest `field`, or null if none is positive.
const findTopPart = (parts, field) => parts.reduce((top, part) => (part[field] > (top?.[field] ?? 0) ? part : top), null);

function describeSources({ dependence, threshold }, topPart, overlapPart) {
  const origin = dependence < threshold ? "Does not depend on the documents" : "Depends on the documents";
  const summary = [`${origin}: dependence ${dependence.toFixed(2)}, threshold ${threshold.toFixed(2)}. `];
  if (topPart) summary.push(`Top source (${formatPercent(topPart.score)}): `, createToken(topPart.text), " ");
  if (!overlapPart) summary.push("No source shares a word with the sentence.");
  else summary.push(overlapPart === topPart ? "Word overlap agrees." : "Word overlap points to the underlined source.");
  return summary;
}

function createPart(part, { dependence, threshold }, topPart, overlapPart) {
  if (part.score === null) return part.text;
  const element = createElement(part === topPart ? "mark" : "span", part === overlapPart ? "overlap" : "", part.text);
  element.title = `Heads ${formatPercent(part.score)}, word overlap ${formatPercent(part.word_overlap)}`;
  const maxIntensity = dependence < threshold ? 0.3 : 1;
  return setIntensity(element, topPart ? (maxIntensity * part.score) / topPart.score : 0);
}

function describeHeads(heads) {
  const names = heads.slice(0, MAX_NAMED_HEADS).join(", ");
  return `Sources are read from the heads ${names}${heads.length > MAX_NAMED_HEADS ? ` and ${heads.length - MAX_NAMED_HEADS} more` : ""}.`;
}

// Without a selection nothing is requested, since the first request selects the model's citation heads.
function buildSourcesRequest() {
  if (!state.selection) return null;
  return { query: { ...buildPromptQuery(), selection: state.selection }, edit: buildEditSpec(), variant: state.variant };
}

export const sourcesPanel = new Panel({
  name: "sources",
  title: "sources",
  buildRequest: buildSourcesRequest,
  renderResult(sources) {
    const parts = sources?.parts ?? [];
    const topParts = [findTopPart(parts, "score"), findTopPart(parts, "word_overlap")];
    if (sources) setChildren("source-summary", describeSources(sources, ...topParts));
    else setChildren("source-summary", state.selection && !this.error ? [NO_SOURCES_TEXT] : []);
    setChildren("source-text", parts.map((part) => createPart(part, sources, ...topParts)));
    getElement("source-heads").textContent = sources ? describeHeads(sources.heads) : "";
    const container = getElement("source-text");
    container.hidden = !sources;
    container.scrollTop = (container.querySelector("mark")?.offsetTop ?? 0) - container.clientHeight / 3;
  },
});

export function renderSources() {
  const sources = sourcesPanel.isStale ? null : sourcesPanel.result;
  const wordIndices = new Set(sources?.word_indices);
  for (const variant of ["base", "edited"]) {
    [...getElement(`text-${variant}`).children].forEach((element, index) => {
      element.classList.toggle("in-sentence", variant === sources?.variant && wordIndices.has(index));
    });
  }
  getElement("sources").hidden = !state.selection;
}
