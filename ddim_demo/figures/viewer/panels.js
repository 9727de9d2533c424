// Renders the panels that encoder.py serializes. A minimal virtual DOM updates elements in place,
// which avoids flicker.

const MAX_NARROW_WIDTH = 820; // The breakpoint of viewer.css, in CSS pixels.
const MIN_COLUMN_WIDTH = 72; // In CSS pixels, including a column's share of the margins and row labels.

/** Creates a virtual node (hyperscript). An attribute `draw` is a callback that replaces `children`. */
const h = (tag, attributes = {}, ...children) => ({ tag, attributes, children: children.flat().filter(Boolean) });

const decodeBase64 = (base64) => Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

/** Updates the children of `parent` to match `virtualNodes`, which are strings or results of `h`. */
function patchChildren(parent, virtualNodes) {
  virtualNodes.forEach((virtualNode, index) => {
    if (typeof virtualNode === "string") patchText(parent, index, virtualNode);
    else patchElement(parent, index, virtualNode);
  });
  while (parent.childNodes.length > virtualNodes.length) parent.lastChild.remove();
}

function patchText(parent, index, text) {
  const node = parent.childNodes[index];
  if (node?.data !== text) setChild(parent, index, document.createTextNode(text));
}

/** Reuses the child at `index` if its tag and class match, and replaces it otherwise. */
function patchElement(parent, index, { tag, attributes: { draw, ...attributes }, children }) {
  let node = parent.childNodes[index];
  if (node?.localName !== tag || node.className !== (attributes.class ?? "")) {
    node = document.createElement(tag);
    setChild(parent, index, node);
  }
  for (const [name, value] of Object.entries(attributes)) {
    if (node.getAttribute(name) !== String(value)) node.setAttribute(name, value);
  }
  if (draw) draw(node);
  else patchChildren(node, children);
}

function setChild(parent, index, node) {
  if (index < parent.childNodes.length) parent.childNodes[index].replaceWith(node);
  else parent.append(node);
}

/** Renders "x_t" with a subscript, and "x̂" with a CSS accent that is centered in any font. */
function typesetLabel(label) {
  return label.split(new RegExp(`(${SUBSCRIPT}|.\u0302)`, "u")).map((segment, index) => {
    if (index % 2 === 0) return segment;
    return segment[0] === "_" ? h("sub", {}, segment[1]) : h("span", { class: "hat" }, segment[0]);
  });
}

/** Typesets `label`, and marks the prefix of "t = 499" so that a dense grid can hide it. */
function typesetCaption(label) {
  const match = label.match(/^(t = )(\d+)$/);
  return match ? [h("span", { class: "caption-prefix" }, match[1]), match[2]] : typesetLabel(label);
}

/** Renders a tile's image, or a box if the image is pending or has placeholder text. */
function renderTile([assetKey, caption, isPreview, isCanvas, position, placeholder], assets, altText) {
  const dataAttributes = { "data-preview": isPreview, "data-canvas": isCanvas, "data-position": position ?? "" };
  const content = assetKey
    ? h("img", { src: assets.get(assetKey), alt: altText, ...dataAttributes })
    : h("div", { class: placeholder ? "tile-placeholder" : "tile-pending" }, placeholder);
  return h("figure", {}, content, caption && h("figcaption", {}, typesetCaption(caption)));
}

function renderColorBar([assetKey, maxValue], assets) {
  return h("div", { class: "color-bar" },
    h("img", { src: assets.get(assetKey), alt: "«Colour scale»" }), h("span", {}, `${maxValue}`), h("span", {}, "0"));
}

/** Returns the number of tiles that fit in a row at a legible size. Only a narrow window has a limit. */
function getMaxColumnCount() {
  return innerWidth > MAX_NARROW_WIDTH ? Infinity : Math.max(Math.floor(innerWidth / MIN_COLUMN_WIDTH), 1);
}

/** Renders a grid. If it has too many columns, it wraps into segments of equal width. */
function renderGrid(panel, assets) {
  const totalColumnCount = panel.rows[0].tiles.length;
  const segmentCount = Math.max(Math.ceil(totalColumnCount / getMaxColumnCount()), 1);
  const columnCount = Math.ceil(totalColumnCount / segmentCount);
  const segments = Array.from({ length: segmentCount }, (_, index) => renderGridSegment(panel, assets, index * columnCount, columnCount));
  return [panel.name && h("b", { class: "grid-name" }, panel.name), ...segments];
}

/** Renders `columnCount` columns from `firstColumn` on, with optional headers, row labels and a color bar. */
function renderGridSegment(panel, assets, firstColumn, columnCount) {
  const hasLabels = panel.rows.some((row) => row.label);
  const columns = Array.from({ length: columnCount }, (_, index) => firstColumn + index);
  const cells = panel.rows.map((row) => [
    hasLabels && h("b", { class: "row-label", "data-color": row.color }, h("span", {}, typesetLabel(row.label))),
    ...columns.map((column) => {
      if (!row.tiles[column]) return h("span");
      const [, caption] = row.tiles[column];
      return renderTile(row.tiles[column], assets, [panel.title, row.label, panel.headers[column], caption].filter(Boolean).join(", "));
    }),
  ]);
  const headers = panel.headers.length && columns.map((column) => h("span", { class: "header" }, typesetCaption(panel.headers[column] ?? "")));
  const colorBar = panel.color_bar && renderColorBar(panel.color_bar, assets);
  const dataAttributes = { "data-dense": columnCount > 8, "data-has-labels": hasLabels, "data-has-color-bar": Boolean(colorBar) };
  return h("div", { class: "tiles", style: `--columns:${columnCount}`, ...dataAttributes },
    headers && hasLabels && h("span"), headers, ...cells, colorBar);
}

/** Renders a table whose first row and first column are headers. */
function renderTable({ rows: [columnNames, ...rows], colors }) {
  return h("table", {},
    h("tr", {}, columnNames.map((name) => h("th", { scope: "col" }, typesetLabel(name)))),
    rows.map(([rowName, ...cells], index) => h("tr", {},
      h("th", { scope: "row", "data-color": colors[index] ?? "neutral" }, typesetLabel(rowName)),
      cells.map((cell) => h("td", {}, cell)))));
}

/** Renders the SVG of a plot or a diagram, and its legend as HTML. */
function renderChart({ svg, title, legend = [] }) {
  // innerHTML is safe here: matplotlib generates the SVG, which contains no user-supplied text.
  const draw = (node) => {
    if (node.svg !== svg) node.innerHTML = svg;
    node.svg = svg;
  };
  const entries = legend.map(([label, color, isLiteral]) => h("span", { "data-color": color }, isLiteral ? label : typesetLabel(label)));
  return [h("div", { class: "chart", role: "img", "aria-label": title, draw }), legend.length && h("p", { class: "legend" }, entries)];
}

function renderPointCloud(panel, assets) {
  const draw = (canvas) => drawPointCloud(canvas, panel, assets);
  const label = `${panel.title}, ${panel.subtitle}`;
  return h("canvas", { width: CANVAS_SIZE, height: CANVAS_SIZE, role: "img", "aria-label": label, "data-canvas": panel.canvas, draw });
}

const PANEL_RENDERERS = { grid: renderGrid, table: renderTable, "point-cloud": renderPointCloud, plot: renderChart, diagram: renderChart };

/** Renders a panel of any type, with its heading and footnote. */
function renderPanel(panel, assets) {
  const style = panel.type === "grid" ? `--columns:${panel.rows[0].tiles.length}` : "";
  const subtitle = [panel.subtitle, panel.timing].filter(Boolean).join(" · ");
  const heading = panel.title && h("h2", {},
    h("b", {}, panel.literal ? panel.title : typesetLabel(panel.title)), " ", h("span", { class: "subtitle" }, typesetLabel(subtitle)));
  return h("section", { class: `is-${panel.type}`, "data-color": panel.color, style },
    heading,
    PANEL_RENDERERS[panel.type](panel, assets),
    panel.footnote && h("p", { class: "footnote" }, typesetLabel(panel.footnote)));
}

/** Renders panels side by side, with the counts that viewer.css uses for sizing. */
function renderPanelRow(panels, assets) {
  const rowCount = Math.max(...panels.map((panel) => (panel.type === "grid" ? panel.rows.length : 1)));
  const areSingleImages = panels.every((panel) => panel.type === "grid" && panel.rows[0].tiles.length === 1);
  const style = `--rows:${rowCount}; --panels:${panels.length}`;
  return h("div", { class: "panel-row", style, "data-rows": rowCount, "data-single-images": areSingleImages },
    panels.map((panel) => renderPanel(panel, assets)));
}
