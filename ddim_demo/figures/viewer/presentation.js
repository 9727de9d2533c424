// Document-level behavior of any page with a viewer: presentation mode, keys, resizing and theme.

/** Installs the listeners. `getVisibleViewer` returns the current tab's viewer, or undefined. */
function installGlobalListeners(getVisibleViewer) {
  const fitViewer = () => getVisibleViewer()?.fitToWindow();
  addEventListener("resize", fitViewer);
  // A page can grow after it was fitted, when a control expands, a heading wraps or a font loads.
  const fitOverflowingPage = () => isPresenting() && !scrollY && getRemainingScrollHeight() > 1 && fitViewer();
  new ResizeObserver(() => requestAnimationFrame(fitOverflowingPage)).observe(document.body);
  // A canvas must be redrawn when the theme class changes.
  new MutationObserver(() => getVisibleViewer()?.player.renderKeyframe()).observe(document.body, { attributeFilter: ["class"] });

  /** `mode` is "viewer-only", "with-controls", or undefined for the normal layout. */
  function setPresentationMode(mode) {
    if (mode) document.body.dataset.presenting = mode;
    else delete document.body.dataset.presenting;
    getVisibleViewer()?.paginator.openPage(0);
  }
  function exitPresentation() {
    setPresentationMode();
    if (document.fullscreenElement) document.exitFullscreen();
  }
  document.addEventListener("fullscreenchange", () => document.fullscreenElement || setPresentationMode());

  document.addEventListener("click", ({ target, detail: clickCount }) => {
    if (target.matches(".start-presentation")) {
      setPresentationMode("viewer-only");
      document.documentElement.requestFullscreen?.().catch(() => {}); // An iframe may forbid it.
    }
    if (target.matches(".toggle-controls")) {
      setPresentationMode(document.body.dataset.presenting === "viewer-only" ? "with-controls" : "viewer-only");
    }
    if (target.matches(".exit-presentation")) exitPresentation();
    // Remove the focus after a mouse click, so that Space toggles playback instead of the button.
    if (clickCount) target.closest(".buttons button")?.blur();
  });

  document.addEventListener("keydown", (event) => {
    const viewer = getVisibleViewer(), { target, key } = event;
    if (target.closest("dialog") || event.altKey || event.ctrlKey || event.metaKey) return;
    if (key === "Escape" && isPresenting()) exitPresentation();
    if (!viewer) return;
    const { player, paginator } = viewer, isInputFocused = target.closest("input:not(.scrubber), select, textarea");
    const arrowStep = !isInputFocused && { ArrowLeft: -1, ArrowRight: 1 }[key];
    // A presentation remote sends PageUp and PageDown, which must not reach a focused slider.
    const presentationStep = isPresenting() && ({ PageUp: -1, PageDown: 1 }[key] ?? arrowStep);
    if (presentationStep) paginator.advance(presentationStep);
    else if (!player.isVisible) return;
    else if (arrowStep) player.seekToIndex(player.visibleIndex + arrowStep);
    else if (key === " " && !isInputFocused && !target.closest("button:not([aria-selected=true])")) player.togglePlayback();
    else return;
    event.preventDefault();
  });
}

/** Keeps the `dark` class in sync with the system theme. In the live app, Gradio does this. */
function syncColorScheme(isAlwaysDark) {
  const darkQuery = matchMedia("(prefers-color-scheme: dark)");
  darkQuery.onchange = () => document.body.classList.toggle("dark", isAlwaysDark || darkQuery.matches);
  darkQuery.onchange();
}
