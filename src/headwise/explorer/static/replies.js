// The base and edited replies, the selected word, and the next-token distribution at that word.

import { addListener, createElement, createSegment, createToken, formatPercent, getElement, setChildren, setIntensity } from "./dom.js";
import { hasQuery, Panel } from "./requests.js";
import { buildEditSpec, buildPromptQuery, buildQuery, config, getDeselectedFields, state, updateState } from "./state.js";

const VARIANTS = ["base", "edited"];

// The index of the word that follows exactly the tokens `prefixIds`, or -1 if the reply does not begin with them.
function findWordAfter(words, prefixIds) {
  let offset = 0;
  for (const [index, { token_ids: tokenIds }] of words.entries()) {
    if (offset === prefixIds.length) return index;
    if (tokenIds.some((id, position) => id !== prefixIds[offset + position])) break;
    offset += tokenIds.length;
  }
  return -1;
}

function containsSelection(words, selection) {
  const word = words[findWordAfter(words, selection.prefix_ids)];
  return word?.token_ids.join() === selection.word_ids.join();
}

// A word that begins a typed answer keeps the comparison of the answers. Any other word replaces them.
function selectWord(variant, words, index) {
  if (!hasQuery(repliesPanel.renderedBody, buildPromptQuery())) return; // the reply belongs to an earlier prompt
  const { toward, against } = state.stashedAnswers ?? state;
  const word = words[index].text.trim();
  const remainingText = words.slice(index).map(({ text }) => text).join("").trimStart();
  const beginsAnswer = (answer) => answer.length >= word.length && remainingText.startsWith(answer);
  const selection = { prefix_ids: words.slice(0, index).flatMap((w) => w.token_ids), word_ids: words[index].token_ids };
  if (word && [toward.trim(), against.trim()].some(beginsAnswer)) {
    updateState({ ...getDeselectedFields(), selection, variant });
  } else {
    updateState({ selection, variant, stashedAnswers: { toward, against }, toward: "", against: "" });
  }
}

function createWord(variant, words, index) {
  const element = Object.assign(createSegment(words[index].text), { role: "button", tabIndex: 0 });
  element.classList.add("word");
  element.addEventListener("click", () => selectWord(variant, words, index));
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    selectWord(variant, words, index);
  });
  return element;
}

function describeFinishReason({ words, finish_reason: finishReason }) {
  const tokenCount = words.flatMap((word) => word.token_ids).length.toLocaleString("en");
  if (finishReason === "length") return `Truncated at ${tokenCount} tokens.`;
  if (finishReason === "context_length") return `Truncated at ${tokenCount} tokens, by the model's context length.`;
  return words.length ? "" : "The reply is empty.";
}

export const repliesPanel = new Panel({
  name: "replies",
  title: "replies",
  buildRequest: () => ({ query: buildPromptQuery(), edit: buildEditSpec() }),
  renderResult(replies) {
    for (const variant of VARIANTS) {
      const words = replies?.[variant].words ?? [];
      setChildren(`text-${variant}`, words.map((_, index) => createWord(variant, words, index)));
      getElement(`finish-${variant}`).textContent = replies ? describeFinishReason(replies[variant]) : "";
    }
    if (!replies || !state.selection) return;
    if (!VARIANTS.some((variant) => containsSelection(replies[variant].words, state.selection))) {
      updateState(getDeselectedFields(), "The selected word is no longer in either reply, so the selection was cleared.");
    }
  },
});

function createProbabilityBar([text, probability]) {
  return setIntensity(createElement("div", "probability", createToken(text), formatPercent(probability)), probability);
}

export const nextTokenPanel = new Panel({
  name: "next",
  title: "next token",
  buildRequest: () => ({ query: buildQuery(), edit: buildEditSpec() }),
  renderResult(prediction) {
    setChildren("preceding-text", prediction ? [createToken(`…${prediction.preceding_text}`)] : []);
    for (const variant of VARIANTS) setChildren(`next-${variant}`, prediction?.[variant].map(createProbabilityBar) ?? []);
  },
});

// A reply has a highlighted word only if it begins with the text before the explained position.
export function renderReplies() {
  const prefixIds = nextTokenPanel.result?.prefix_ids;
  for (const variant of VARIANTS) {
    const words = repliesPanel.result?.[variant].words ?? [];
    const currentIndex = prefixIds ? findWordAfter(words, prefixIds) : -1;
    [...getElement(`text-${variant}`).children].forEach((element, index) => {
      element.ariaCurrent = index === currentIndex;
    });
  }
  const isTruncated = VARIANTS.some((variant) => repliesPanel.result?.[variant].finish_reason === "length");
  getElement("write-more").hidden = !isTruncated || state.maxNewTokens >= config.maxNewTokens;
  getElement("write-less").hidden = state.maxNewTokens <= config.defaultNewTokens;
  getElement("clear-selection").hidden = !state.selection;
}

addListener("write-more", "click", () => updateState({ maxNewTokens: Math.min(2 * state.maxNewTokens, config.maxNewTokens) }));
addListener("write-less", "click", () => updateState({ maxNewTokens: Math.max(state.maxNewTokens / 2, config.defaultNewTokens) }));
addListener("clear-selection", "click", () => updateState(getDeselectedFields()));
