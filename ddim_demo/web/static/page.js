// Entry point of the live app: the `ddim` object that Gradio's events call, and page-wide listeners.

const DEBOUNCE_MILLISECONDS = 40; // Merges the change events of a dragged slider into one run.
const TYPING_DEBOUNCE_MILLISECONDS = 400;
const viewers = new Map();
const getVisibleViewer = () => [...viewers.values()].find((viewer) => viewer.root.offsetParent);
let areRunsEnabled = false, isTyping = false, isManualRun = false, runTimer;
let thumbnailNames = [], thumbnailModel; // The examples and the model of the current thumbnails.

window.ddim = {
  viewers,
  pageId,
  savedTabs,

  /** Creates a tab's viewer once Gradio has rendered its markup in `element`. */
  mountViewer(element, { command, formats }, requestExport) {
    viewers.set(command, new LiveViewer(element.querySelector(".viewer"), command, formats, requestExport));
    this.scheduleRun();
  },

  /** Allows automatic runs, which must wait until a link's settings have been applied. */
  enableRuns() {
    areRunsEnabled = true;
    this.scheduleRun();
  },

  /** Clicks the visible tab's Run button after a debounce delay. */
  scheduleRun() {
    clearTimeout(runTimer);
    runTimer = setTimeout(() => {
      isTyping = false;
      updateStepSliders();
      updateAccessibleNames();
      if (areRunsEnabled) getVisibleViewer()?.tabElement.querySelector(".run").click();
    }, isTyping ? TYPING_DEBOUNCE_MILLISECONDS : DEBOUNCE_MILLISECONDS);
  },

  /** Runs the selected tab, unless its run was stopped and the model has not changed since. */
  handleTabSelect() {
    setTimeout(() => (getVisibleViewer()?.isStopped ? getVisibleViewer().syncUrl() : this.scheduleRun()), DEBOUNCE_MILLISECONDS);
  },

  handleModelChange() {
    for (const viewer of viewers.values()) viewer.isStopped = false;
    this.scheduleRun();
  },

  /** Returns a RunRequest for the setting `names` and `values`. Clears another model's thumbnails. */
  buildRunRequest(viewer, names, model, label, scale, ...values) {
    const settings = Object.fromEntries(names.map((name, index) => [name, values[index] ?? null]));
    const isAutomatic = !isManualRun;
    isManualRun = false;
    if (thumbnailModel !== model) this.showThumbnails(Object.fromEntries(thumbnailNames.map((name) => [name, ""])));
    thumbnailModel = model;
    return viewer.createRunRequest({ model, label, scale, settings }, isAutomatic);
  },

  toggleAdvancedSettings(command) {
    const tabElement = document.getElementById(`tab-${command}`);
    tabElement.querySelector(".more").ariaExpanded = tabElement.toggleAttribute("data-advanced-open");
  },

  /** Sets one CSS variable per example, which the image pickers use as a background. */
  showThumbnails(urlsByName) {
    thumbnailNames = Object.keys(urlsByName);
    for (const [name, url] of Object.entries(urlsByName)) {
      document.body.style.setProperty(`--${name.replace(":", "-")}`, url ? `url(${url})` : "none");
    }
  },

  /** Shows a model's loading progress before the first run, or a warning about the link. */
  showPageMessage({ warning, state, status, progress_fraction: progressFraction }) {
    if (state && !areRunsEnabled) getVisibleViewer()?.setStatus(state, status, progressFraction);
    if (!warning) return;
    const banner = Object.assign(document.createElement("p"), { id: "warning", role: "alert", textContent: warning });
    document.getElementById("masthead").after(banner);
    // The next user input dismisses the warning. The synthetic click of scheduleRun does not.
    for (const type of ["input", "click"]) document.addEventListener(type, ({ isTrusted }) => isTrusted && banner.remove());
  },
};

document.body.lang = LANGUAGE; // Gradio sets the root element's `lang` to the browser's language.
// With @font-face, Chromium keeps missing-glyph boxes in the text that triggered the font load.
for (const weight of FONT_WEIGHTS) {
  new FontFace(FONT_FAMILY, `url(font/${weight})`, { weight }).load().then((face) => document.fonts.add(face), () => {});
}
installGlobalListeners(getVisibleViewer);
// Reload after history navigation, since the Gradio session has ended by then.
addEventListener("popstate", () => location.reload());
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

/** Returns the pickers of `tabElement` that receive `fileCount` files, pasted or dropped on `target`. */
function selectPickers(tabElement, fileCount, target) {
  const pickers = [...tabElement.querySelectorAll(".picker:has([type=file])")];
  // Beside a required image, optional ones are its annotations, and must be targeted explicitly.
  const requiredPickers = pickers.filter((picker) => picker.dataset.required === "true");
  const defaultPickers = requiredPickers.length ? requiredPickers : pickers;
  if (fileCount > 1) return defaultPickers;
  const picker = pickers.find((picker) => picker.contains(target))
    ?? defaultPickers.find((picker) => picker.dataset.empty === "true")
    ?? defaultPickers[0];
  return picker ? [picker] : [];
}

/** Passes each pasted or dropped file to an image picker of the visible tab. */
function dispatchFiles(files, target) {
  const viewer = getVisibleViewer(), fileCount = files.length;
  if (!viewer || !fileCount) return;
  const pickers = selectPickers(viewer.tabElement, fileCount, target), maxCount = pickers.length;
  if (!maxCount) return viewer.showMessage("«This tab has no image input. Use the Invert or Edit tab.»", true);
  if (fileCount > maxCount) return viewer.showMessage(`«Got ${fileCount} files, but this tab accepts at most ${maxCount} at a time.»`, true);
  files.forEach((file, index) => pickers[index].dispatchEvent(new CustomEvent("file", { detail: file, bubbles: true })));
}
document.addEventListener("paste", ({ clipboardData }) => dispatchFiles([...clipboardData.files], document.activeElement));
for (const type of ["dragover", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type === "drop") dispatchFiles([...event.dataTransfer.files], event.target);
  });
}

// In an open menu, an arrow key selects an option, and must not also scroll the page.
document.addEventListener("keydown", (event) => {
  if (event.target.matches("[role=combobox]") && ["ArrowUp", "ArrowDown"].includes(event.key)) event.preventDefault();
});

// Typing "12" produces the intermediate value "1", which must neither run nor be rejected.
document.addEventListener("input", ({ inputType }) => { isTyping = Boolean(inputType); }, true);

document.addEventListener("click", ({ target, detail: clickCount, isTrusted }) => {
  if (isTrusted && target.closest(".run")) {
    isManualRun = true;
    clearTimeout(runTimer); // A pending automatic run would replace this one.
  }
  if (target.matches(".language")) switchLanguage(target.lang);
  // Remove the focus after a mouse click, so that Space toggles playback instead of the button.
  if (clickCount) target.closest(".actions button, .new-seed")?.blur();
}, true);
