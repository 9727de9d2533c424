// Entry point of the static site, which loads the scenes that build.py wrote on demand.

const findElement = (selector) => document.querySelector(selector);
const dataFilePromises = new Map();
let currentTab;

for (const tab of TABS) tab.settings = Object.fromEntries(tab.controls.map((control) => [control.name, control.default]));

/** Returns a cached promise of a data file's content. A failed load is evicted, to allow a retry. */
function loadDataFile(name) {
  if (!dataFilePromises.has(name)) {
    dataFilePromises.set(name, new Promise((resolve, reject) => {
      const script = Object.assign(document.createElement("script"), { src: `${DATA_DIRECTORY}/${name}.js` });
      script.onload = () => resolve(script.content);
      script.onerror = () => reject(dataFilePromises.delete(name));
      document.head.append(script);
    }));
  }
  return dataFilePromises.get(name);
}

/** Returns the viewer of `tab`, creating it on first use. */
function getViewer(tab) {
  if (!tab.viewer) {
    const viewer = tab.viewer = new Viewer(findElement("template").content.firstElementChild.cloneNode(true));
    viewer.root.dataset.command = tab.command;
    viewer.player.onPositionChange = () => syncUrl();
    patchChildren(viewer.findElement(".exports"), [h("button", { class: "link" }, "«Link»")]);
    viewer.findElement(".link").onclick = async () => viewer.showMessage(await copyLinkToClipboard(buildUrl()));
  }
  return tab.viewer;
}

/** Returns the absolute URL of the current tab, its settings and its player position. */
function buildUrl() {
  const { pausedPosition } = getViewer(currentTab).player;
  const position = pausedPosition === undefined ? {} : { moment: pausedPosition };
  const query = new URLSearchParams({ v: LINK_VERSION, lang: "«en»", tab: currentTab.command, ...currentTab.settings, ...position });
  return new URL(`?${query}`, location.href).href;
}

function syncUrl() {
  scheduleUrlUpdate(buildUrl(), { command: currentTab.command });
}

/** Opens the tab and settings in the URL, and reports the values that were not precomputed. */
function applyUrl() {
  const query = new URLSearchParams(location.search.replaceAll("&amp;", "&"));
  const linkedTab = TABS.find(({ command }) => command === (query.get("tab") ?? TABS[0].command));
  const tab = linkedTab ?? TABS[0], missingValues = linkedTab ? [] : [`«the tab» ${query.get("tab")}`];
  // A link of an earlier version omits settings whose defaults have changed since.
  for (const [name, value] of Object.entries(tab.legacyDefaults[query.get("v")] ?? {})) {
    if (!query.has(name)) query.set(name, value);
  }
  for (const { name, label, values } of tab.controls.filter(({ name }) => query.has(name))) {
    const value = values.find((candidate) => String(candidate) === query.get(name) || candidate === parseFloat(query.get(name)));
    if (value === undefined) missingValues.push(`${label} ${query.get(name)}`);
    else tab.settings[name] = value;
  }
  for (const [name, [label, value]] of Object.entries({ ...tab.fixedSettings, ...MODEL_SETTINGS })) {
    if (query.has(name) && query.get(name) !== String(value)) missingValues.push(`${label} ${query.get(name)}`);
  }
  getViewer(tab).player.selectedPosition = getPositionFromUrl();
  openTab(tab);
  const list = missingValues.join(", ");
  if (list) tab.viewer.showMessage(`«This static site has no precomputed result for: ${list}. Use the live app.»`, true);
}

/** Makes `nextTab` current, and renders the tab bars, its text and its scene. */
function openTab(nextTab) {
  currentTab?.viewer.player.pausePlayback();
  currentTab = nextTab;
  const renderButton = (tab, text, isSelected) => h("button", { role: "tab", "data-tab": tab.command, "aria-selected": isSelected }, text);
  const firstTabPerGroup = TABS.filter((tab) => tab === TABS.find(({ group }) => group === tab.group));
  const subtabs = TABS.filter(({ group }) => group === currentTab.group);
  patchChildren(findElement("#groups"), firstTabPerGroup.map((tab) => renderButton(tab, tab.group, tab.group === currentTab.group)));
  patchChildren(findElement("#subtabs"), subtabs.length > 1 ? subtabs.map((tab) => renderButton(tab, tab.label, tab === currentTab)) : []);
  findElement(".tab-text").innerHTML = currentTab.textHtml; // Trusted: it contains no user-supplied text.
  findElement("main").replaceChildren(getViewer(currentTab).root);
  showSelectedScene();
}

/** Renders one button group per control of the current tab. */
function renderControls() {
  const { controls, settings } = currentTab;
  patchChildren(findElement("#controls"), [
    ...controls.map(({ name, label, description, values, valueLabels }, controlIndex) => h("div", { title: description },
      h("b", {}, label),
      h("div", { role: "group", "aria-label": label }, values.map((value, valueIndex) => (
        h("button", { "data-control-index": controlIndex, "data-value-index": valueIndex, "aria-pressed": value === settings[name] },
          valueLabels[valueIndex])))))),
    h("p", {}, "«These results are precomputed. Other settings, image uploads, drawing and exports need the live app, ddim-demo.»"),
  ]);
}

/** Loads and shows the scene for the current settings, unless they change while it loads. */
async function showSelectedScene() {
  const viewer = getViewer(currentTab), { controls, settings, files } = currentTab;
  const combinationIndex = controls.reduce((index, { name, values }) => index * values.length + values.indexOf(settings[name]), 0);
  const fileNames = viewer.requestedFiles = files[combinationIndex];
  renderControls();
  viewer.showMessage("");
  Object.assign(viewer.root.dataset, { state: "busy", outdated: true });
  const loadFailure = [{ error: "«This result could not be loaded. Check the network connection, and select it again.»" }];
  const contents = await Promise.all(fileNames.map(loadDataFile)).catch(() => loadFailure), [{ scene, footer, error }] = contents;
  if (viewer.requestedFiles !== fileNames) return;
  Object.assign(viewer.root.dataset, { state: error ? "error" : "done", outdated: Boolean(error) });
  viewer.findElement(".status").textContent = error ?? "";
  if (error) return;
  for (const { assets } of contents) viewer.addAssets(assets);
  viewer.showScene(JSON.parse(scene), footer, true);
  viewer.fitToWindow();
  syncUrl();
}

document.addEventListener("click", ({ target, detail: clickCount }) => {
  const { tab: command, controlIndex, valueIndex } = target.dataset;
  if (command) openTab(TABS.find((tab) => tab.command === command));
  if (controlIndex) {
    const { name, values } = currentTab.controls[controlIndex];
    currentTab.settings[name] = values[valueIndex];
    showSelectedScene();
    if (clickCount) target.blur(); // Space must toggle playback instead of this button.
  }
});
addEventListener("popstate", applyUrl);
syncColorScheme(false);
installGlobalListeners(() => currentTab.viewer);
applyUrl();
