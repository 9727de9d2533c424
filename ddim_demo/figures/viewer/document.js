// Entry point of an exported HTML file. document.py defines CONTENT.

const NOTEBOOK_TILE_SIZE = 200;
const isInNotebook = location.href === "about:srcdoc" && window.frameElement;
const { scene, assets, footer, export_options: options } = CONTENT;

if (isInNotebook) document.body.classList.toggle("dark", options.dark);
else syncColorScheme(options.dark);
const viewer = new Viewer(document.querySelector(".viewer"));
viewer.player.selectedPosition = getPositionFromUrl() ?? options.moment ?? undefined;
viewer.addAssets(assets);
viewer.showScene(JSON.parse(scene), footer, true);
for (const heading of document.querySelectorAll("h1")) {
  patchChildren(heading, options.title === null ? typesetLabel(document.title) : [options.title]);
}

// In a notebook, the tile size is fixed and the iframe is resized to fit the viewer.
if (isInNotebook) {
  viewer.fitToWindow = () => viewer.setTileSize(NOTEBOOK_TILE_SIZE);
  viewer.findElement(".buttons").hidden = true;
  const resizeFrame = () => { frameElement.style.height = `${document.body.offsetHeight + 2}px`; };
  new ResizeObserver(resizeFrame).observe(document.body);
}
installGlobalListeners(() => viewer);
viewer.fitToWindow();
