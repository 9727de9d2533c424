// URL and clipboard helpers for the live app and the static site.

const URL_DEBOUNCE_MILLISECONDS = 200; // Browsers rate-limit history updates.
let urlUpdateTimer;

/** Sets the URL after a debounce delay. A change of `state.command`, the tab, adds a history entry. */
function scheduleUrlUpdate(url, state, onUpdate = () => {}) {
  clearTimeout(urlUpdateTimer);
  urlUpdateTimer = setTimeout(() => {
    const hasTabChanged = history.state?.command && history.state.command !== state.command;
    history[hasTabChanged ? "pushState" : "replaceState"](state, "", url);
    onUpdate();
  }, URL_DEBOUNCE_MILLISECONDS);
}

/** Returns the player position in the query parameter `moment`, or undefined. */
function getPositionFromUrl() {
  const position = parseFloat(new URLSearchParams(location.search).get("moment"));
  return Number.isFinite(position) ? position : undefined;
}

/** Copies `link` to the clipboard. Returns a message for the user, with the link if that failed. */
async function copyLinkToClipboard(link) {
  try {
    await navigator.clipboard.writeText(link);
    return "«Link copied.»";
  } catch {
    return `«Copy this link: ${link}»`;
  }
}
