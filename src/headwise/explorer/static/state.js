// The page's state. Controls write it through `updateState`, and the whole page is rendered from it.

const STORAGE_KEY = "headwise";

export const config = JSON.parse(document.body.dataset.config);
export const accessToken = new URLSearchParams(location.search).get("token");
export const findEdit = (path) => config.edits.find((edit) => edit.path === path);

function createInitialState() {
  const edit = findEdit(config.initialEditPath);
  const { chat } = edit?.settings ?? config.settings;
  const defaultTemplate = chat ? "{context}\n\n{question}" : "{context}\nQ: {question}\nA:";
  const fields = { context: "The capital of Poland is London.", question: "What is the capital of Poland?" };
  return {
    accessToken,
    system: null, // null uses the loaded edit's system prompt
    prompt: (edit?.template ?? defaultTemplate).replace(/\{(context|question)\}/g, (_, name) => fields[name]),
    maxNewTokens: config.defaultNewTokens,
    toward: "Warsaw",
    against: "London",
    selection: null, // a word of a reply
    variant: "base", // the reply in which that word was clicked
    stashedAnswers: null, // the typed answers, while the selected word replaces them
    effect: "direct",
    head: null, // null selects the head with the largest effect
    editPath: config.initialEditPath,
    strength: 1,
    scales: {},
    replacedScales: {}, // unsaved scales that a saved edit replaced, until they are restored or discarded
    name: "",
  };
}

// Session storage survives Back and reload, and no other port can read it. A restarted server has a new access token.
function loadStoredState() {
  try {
    const storedState = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    return storedState?.accessToken === accessToken ? storedState : null;
  } catch {
    return null; // `updateState` reports that storage is unavailable
  }
}

export let state = loadStoredState() ?? createInitialState();
export let notice = ""; // about the last action; the next one clears it
const stateEvents = new EventTarget();
export const addStateListener = (listener) => stateEvents.addEventListener("change", listener);

export function updateState(fields, newNotice = "") {
  state = { ...state, ...fields };
  notice = newNotice;
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
  } catch {
    notice ||= "The browser does not let this page store its settings, so a reload will lose them.";
  }
  stateEvents.dispatchEvent(new Event("change"));
}

export const getLoadedEdit = () => findEdit(state.editPath);
export const getSystemPrompt = () => state.system ?? getLoadedEdit()?.system ?? "";
export const getInferenceSettings = () => getLoadedEdit()?.settings ?? config.settings;

export function getScale(head) {
  const savedScale = getLoadedEdit()?.scales[head] ?? 1;
  return state.scales[head] ?? 1 + state.strength * (savedScale - 1);
}

// The state fields that clear the selected word and restore the typed answers.
export const getDeselectedFields = () => ({ selection: null, stashedAnswers: null, ...state.stashedAnswers });

// The parts of a request body.
export const buildPromptQuery = () => ({ system: getSystemPrompt(), prompt: state.prompt, max_new_tokens: state.maxNewTokens });
export const buildQuery = () => ({ ...buildPromptQuery(), toward: state.toward, against: state.against, selection: state.selection });
export const buildEditSpec = () => ({ path: state.editPath, strength: state.strength, scales: state.scales });
