// Builds the links that links.py parses, keeps the URL in sync with the settings, and saves
// each tab's settings for a reload.

const LANGUAGE = "«en»"; // Each catalog translates this to its language code.
const isCustomImage = (value) => /^(upload|data):/.test(value);
// The key of the upload quota and of the saved tabs. It survives a reload and history navigation,
// whereas opening a link starts with a new one.
const pageId = history.state?.pageId ?? crypto.getRandomValues(new Uint32Array(3)).join("-");
const savedTabs = readSavedTabs(); // The fields of a SavedTab, by command name.

function readSavedTabs() {
  try {
    return JSON.parse(sessionStorage.getItem(pageId)) ?? history.state?.savedTabs ?? {};
  } catch {
    return history.state?.savedTabs ?? {};
  }
}

/** Saves a tab in session storage, which all history entries share. */
function saveTab(command, query, settings) {
  const uploadIds = Object.fromEntries(Object.entries(settings).filter(([, value]) => isCustomImage(value)));
  savedTabs[command] = { query: Object.fromEntries(query), upload_ids: uploadIds };
  try {
    sessionStorage.setItem(pageId, JSON.stringify(savedTabs));
  } catch {
    // Storage can be blocked in an iframe. The copy in the history state then serves a reload.
  }
}

/** Returns the query parameters of a link. Empty settings and custom images are omitted. */
function buildQuery(command, { model, label, scale, settings, position }) {
  const settingEntries = Object.entries(settings).filter(([, value]) => value !== null && value !== "" && !isCustomImage(value));
  const guidanceEntries = label ? [["label", label], ["scale", scale ?? ""]] : [];
  const positionEntries = position === undefined ? [] : [["moment", position]];
  return new URLSearchParams([
    ["v", LINK_VERSION], ["lang", LANGUAGE], ["tab", command], ["model", model], ...guidanceEntries, ...settingEntries, ...positionEntries,
  ]);
}

function buildLink(command, request) {
  return `${SPACE_URL ?? location.origin + location.pathname}?${buildQuery(command, request)}`;
}

/** Stores `request` in the URL, so that it survives a reload, which also follows a lost connection. */
function storeInUrl(command, request) {
  const query = buildQuery(command, request);
  // Preserve the parameters of Gradio and the hosting platform, such as __theme.
  const platformEntries = [...new URLSearchParams(location.search)].filter(([key]) => key.startsWith("__"));
  saveTab(command, query, request.settings);
  scheduleUrlUpdate(`?${new URLSearchParams([...query, ...platformEntries])}`, { command, pageId, savedTabs }, () => {
    if (SPACE_URL && parent !== window) {
      parent.postMessage({ queryString: `?${query}` }, new URL(SPACE_URL).origin);
    }
  });
}

/** Reloads with `lang` changed, since the server translates the page. `savedTabs` restores the settings. */
function switchLanguage(language) {
  const query = new URLSearchParams(location.search);
  query.set("lang", language);
  clearTimeout(urlUpdateTimer);
  history.replaceState(history.state, "", `?${query}`);
  location.reload();
}
