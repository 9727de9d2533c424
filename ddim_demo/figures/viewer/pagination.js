// Splits a tab into pages that fit the window in presentation mode. It measures the rendered
// layout, so it needs no data about any tab.

// A block is the unit of pagination. The title and the footer are displayed on every page.
const DOCUMENT_BLOCK_SELECTOR = ".tab-text, .equations";
const VIEWER_BLOCK_SELECTOR = ".panel-rows > .panel-row, .player";
// Scales of the text and tile sizes, in descending order. The first that fits a page is used.
const PAGE_SCALES = [1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7];
const MIN_SINGLE_PAGE_SCALE = 0.85; // A tab that needs a smaller scale is split into pages.
const SCROLL_FRACTION = 0.8; // Of the window height, for a page that fits at no scale.

const isPresenting = () => "presenting" in document.body.dataset;
const getRemainingScrollHeight = () => document.documentElement.scrollHeight - innerHeight - scrollY;
const setPageScale = (scale) => document.body.style.setProperty("--page-scale", scale);

class Paginator {
  blocks = [];
  pages = []; // Arrays of blocks. Empty outside presentation mode.
  pageIndex = 0;

  constructor(viewer) {
    this.viewer = viewer;
    this.button = viewer.findElement(".next-page");
    this.button.onclick = () => this.openPage((this.pageIndex + 1) % this.pages.length);
  }

  /** Recomputes the pages, and displays the current one at the largest scale that fits. */
  paginate() {
    for (const block of document.querySelectorAll("[data-off-page]")) block.removeAttribute("data-off-page");
    this.pages = [];
    if (!isPresenting()) return;
    const candidates = [...document.querySelectorAll(DOCUMENT_BLOCK_SELECTOR), ...this.viewer.root.querySelectorAll(VIEWER_BLOCK_SELECTOR)];
    this.blocks = candidates.filter((block) => block.offsetHeight);
    this.button.hidden = true;
    this.pages = this.tryPage(this.blocks, MIN_SINGLE_PAGE_SCALE) ? [this.blocks] : this.packBlocks();
    this.pageIndex = Math.min(this.pageIndex, this.pages.length - 1);
    this.button.hidden = this.pages.length < 2;
    this.button.textContent = `${this.pageIndex + 1} / ${this.pages.length}`;
    if (!PAGE_SCALES.some((scale) => this.tryPage(this.pages[this.pageIndex], scale))) setPageScale(1);
  }

  /** Returns pages that are filled greedily with the blocks, in document order. */
  packBlocks() {
    const pages = [[]];
    this.button.hidden = false; // It can change the footer's height.
    for (const block of this.blocks) {
      if (pages.at(-1).length && !this.tryPage([...pages.at(-1), block], 1)) pages.push([]);
      pages.at(-1).push(block);
    }
    return pages;
  }

  /** Displays only `pageBlocks` at `scale`, and returns whether they fit with the minimum tile size. */
  tryPage(pageBlocks, scale) {
    for (const block of this.blocks) block.toggleAttribute("data-off-page", !pageBlocks.includes(block));
    setPageScale(scale);
    return this.viewer.tryTileSize(this.viewer.getMinTileSize());
  }

  openPage(pageIndex) {
    this.pageIndex = pageIndex;
    scrollTo(0, 0);
    this.viewer.fitToWindow();
  }

  /**
   * Advances by one keyframe, scroll step or page, in that order of priority.
   * `direction` is 1 or -1. Advancing past the last page wraps to the first.
   */
  advance(direction) {
    const { player } = this.viewer, isForward = direction > 0;
    if (player.isVisible && player.visibleIndex !== (isForward ? player.lastIndex : 0)) {
      player.seekToIndex(player.visibleIndex + direction);
    } else if ((isForward ? getRemainingScrollHeight() : scrollY) > 1) {
      scrollBy(0, direction * SCROLL_FRACTION * innerHeight);
    } else if (isForward || this.pageIndex > 0) {
      this.openPage((this.pageIndex + direction) % Math.max(this.pages.length, 1));
      if (player.isVisible) player.seekToIndex(isForward ? 0 : player.lastIndex);
    }
  }
}
