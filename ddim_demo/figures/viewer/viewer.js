// Displays one scene: its player, its panels and its commentary.

const ASSET_KEY_LENGTH = 16;
const MAX_PIXELATED_WIDTH = 128; // A larger image is usually reduced, which nearest-neighbor sampling would alias.
// Bounds on the tile size, as fractions of the window width.
const MIN_TILE_FRACTION = 0.046, MIN_PLAYER_TILE_FRACTION = 0.11, MIN_PRESENTED_TILE_FRACTION = 0.08;
const MAX_TILE_FRACTION = 0.34;

class Viewer {
  assets = new Map(); // Data URLs of images and base64 arrays, by asset key.

  /** `root` is an element with the markup of viewer.html. */
  constructor(root) {
    this.root = root;
    this.player = new Player(this.findElement(".player"), (panels) => renderPanelRow(panels, this.assets));
    this.paginator = new Paginator(this);
    root.addEventListener("click", ({ target }) => target.matches("figure img") && this.handleImageClick(target));
    root.addEventListener("load", ({ target }) => target.toggleAttribute("data-large", target.naturalWidth > MAX_PIXELATED_WIDTH), { capture: true });
  }

  /** Seeks to the image's position if it has one. Otherwise enlarges it, unless it is drawable. */
  handleImageClick(image) {
    const { position, canvas } = image.dataset;
    if (position && this.player.keyframes.length) this.player.seekToIndex(this.player.findNearestIndex(Number(position)));
    else if (canvas !== "true" || !this.supportsDrawing) openLightbox(image, this.root);
  }

  findElement(selector) {
    return this.root.querySelector(selector);
  }

  /** Stores the "key data" lines that SceneEncoder.encode returns as `assets`. */
  addAssets(lines) {
    for (const line of lines?.split("\n") ?? []) {
      this.assets.set(line.slice(0, ASSET_KEY_LENGTH), line.slice(ASSET_KEY_LENGTH + 1));
    }
  }

  /** Renders `scene`, whose assets must have been added. A first ping-pong scene autoplays. */
  showScene(scene, footerText, isFinished) {
    const isFirstScene = this.findElement(".viewer-footer").hidden;
    const commentary = scene.commentary ? [h("b", {}, "«What to notice.» "), ...typesetLabel(scene.commentary)] : [];
    this.scene = scene;
    this.renderPanelRows();
    patchChildren(this.findElement(".commentary"), commentary);
    patchChildren(this.findElement(".title"), typesetLabel(scene.title));
    this.findElement(".conclusion").textContent = scene.conclusion;
    this.findElement(".footer-text").textContent = footerText;
    this.findElement(".viewer-footer").hidden = false;
    this.player.loadScene(scene, isFinished);
    const canAutoplay = this.player.selectedPosition === undefined && !matchMedia("(prefers-reduced-motion)").matches;
    if (isFirstScene && scene.is_ping_pong && canAutoplay) this.player.startPlayback();
  }

  /** Renders the scene's rows above and below the player, for the current window width. */
  renderPanelRows() {
    const renderRows = (rows) => rows.map((panels) => renderPanelRow(panels, this.assets));
    patchChildren(this.findElement(".above-player"), renderRows(this.scene.rows_above_player));
    patchChildren(this.findElement(".below-player"), renderRows(this.scene.panel_rows));
    this.maxColumnCount = getMaxColumnCount();
  }

  /** Shows `text` next to the run status, so that it does not replace "Stopped" or a run's error. */
  showMessage(text, isError = false) {
    Object.assign(this.findElement(".message"), { textContent: text }).dataset.error = isError;
  }

  setTileSize(size) {
    this.root.style.setProperty("--tile-size", `${size}px`);
  }

  /** Returns the minimum tile size for the visible panels, in CSS pixels. */
  getMinTileSize() {
    const defaultFraction = isPresenting() ? MIN_PRESENTED_TILE_FRACTION : MIN_TILE_FRACTION;
    const scale = isPresenting() ? Number(document.body.style.getPropertyValue("--page-scale")) : 1;
    return Math.round(scale * innerWidth * (this.player.isVisible ? MIN_PLAYER_TILE_FRACTION : defaultFraction));
  }

  /** Sets the tile size, and returns whether the viewer ends within the window plus `extraHeight`. */
  tryTileSize(size, extraHeight = 0) {
    this.setTileSize(size);
    const bottomMargin = parseFloat(getComputedStyle(this.root).getPropertyValue("--bottom-margin"));
    return this.root.getBoundingClientRect().bottom + scrollY + bottomMargin <= innerHeight + extraHeight;
  }

  /**
   * Sets the largest tile size that needs no scrolling, by bisection, so that tabs need no sizes.
   * `extraHeight` is the overflow that is allowed outside presentation mode, in CSS pixels.
   */
  fitToWindow(extraHeight = 0) {
    if (!this.root.offsetParent) return;
    if (this.scene && this.maxColumnCount !== getMaxColumnCount()) {
      this.renderPanelRows();
      this.player.renderKeyframe();
    }
    document.body.style.setProperty("--title-height", `${this.findElement(".title").offsetHeight}px`);
    this.paginator.paginate();
    let lowerBound = this.getMinTileSize(), upperBound = Math.round(innerWidth * MAX_TILE_FRACTION);
    while (upperBound - lowerBound > 2) {
      const size = Math.round((lowerBound + upperBound) / 2);
      if (this.tryTileSize(size, isPresenting() ? 0 : extraHeight)) lowerBound = size;
      else upperBound = size;
    }
    this.setTileSize(lowerBound);
  }
}

/** Shows an image enlarged in a modal dialog, which closes on a click. */
function openLightbox({ src, alt }, parent) {
  const dialog = Object.assign(document.createElement("dialog"), { className: "lightbox" });
  patchChildren(dialog, [h("img", { src, alt }), h("p", {}, typesetLabel(alt))]);
  dialog.onclick = () => dialog.close();
  dialog.onclose = () => dialog.remove();
  parent.append(dialog);
  dialog.showModal();
}
