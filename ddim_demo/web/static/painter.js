// The drawing control for images and point clouds. Its value is the stroke string that strokes.py
// parses. Gradio supplies `element`, `props` and `trigger`.

const MIN_POINT_DISTANCE = 2; // Between consecutive points of a stroke, in percent of the image size.
const MAX_CLICK_PIXELS = 16; // On a point cloud, a pointer that moves less than this adds a point.
const HOLD_MILLISECONDS = 250; // A touch that rests this long draws in any direction, instead of scrolling.
const SIMPLIFICATION_TOLERANCES = [0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 16]; // In percent of the image size.
const INPAINT_COLOR = "#b3b3b3";
const tabElement = element.closest(".tab-view");
const { brushColor, brushWidth, maxLength, maxPresetLength } = element.querySelector(".painter").dataset;
const brush = { color: brushColor, width: brushWidth };
const clearedStrokeLists = []; // Lets Undo revert Clear.
// An overlay that shows new strokes until the server's result includes them.
const previewCanvas = Object.assign(document.createElement("canvas"), { className: "stroke-preview", hidden: true });
document.body.append(previewCanvas);
let activeStroke;

const clampFraction = (fraction) => Math.min(Math.max(fraction, 0), 1);
const getStrokes = () => props.value.split("_").filter((stroke) => stroke && stroke !== "none");
const isPreset = (stroke) => !stroke.includes("."); // A preset name has no coordinates.
const formatStroke = (color, width, points) => [color, width, ...points.map((xy) => xy.join("."))].join("-");

function setStrokes(strokes) {
  props.value = fitStrokes(strokes).join("_") || "none";
  trigger("change");
}

function clearStrokes() {
  if (!getStrokes().length) return;
  clearedStrokeLists.push(getStrokes());
  setStrokes([]);
}

/** Appends a stroke or a preset name. On a phone, scrolls to the result, which is below the image. */
function addStroke(stroke) {
  setStrokes([...getStrokes(), stroke]);
  tabElement.querySelector(".stage:has(img[data-canvas=true])")?.scrollIntoView({ block: "nearest", behavior: "smooth" });
}

/** Simplifies `strokes` as little as `maxLength` requires. Returns them unchanged if they cannot fit. */
function fitStrokes(strokes) {
  const padPreset = (stroke) => (isPreset(stroke) ? stroke.padEnd(maxPresetLength) : stroke);
  const isWithinLimit = (list) => list.map(padPreset).join("_").length <= maxLength;
  if (isWithinLimit(strokes)) return strokes;
  for (const tolerance of SIMPLIFICATION_TOLERANCES) {
    const simplifiedStrokes = strokes.map((stroke) => simplifyStroke(stroke, tolerance));
    if (isWithinLimit(simplifiedStrokes)) return simplifiedStrokes;
  }
  return strokes;
}

function simplifyStroke(stroke, tolerance) {
  if (isPreset(stroke)) return stroke;
  const [color, width, ...coordinates] = stroke.split("-");
  return formatStroke(color, width, simplifyPolyline(coordinates.map((xy) => xy.split(".").map(Number)), tolerance));
}

/** Ramer-Douglas-Peucker: removes the points that are within `tolerance` of the remaining polyline. */
function simplifyPolyline(points, tolerance) {
  if (points.length < 3) return points;
  const distances = points.map((point) => computeSegmentDistance(point, points[0], points.at(-1)));
  const maxDistance = Math.max(...distances), index = distances.indexOf(maxDistance);
  if (maxDistance <= tolerance) return [points[0], points.at(-1)];
  return [...simplifyPolyline(points.slice(0, index + 1), tolerance).slice(0, -1), ...simplifyPolyline(points.slice(index), tolerance)];
}

/** Returns the distance from (x, y) to the line segment from (x0, y0) to (x1, y1). */
function computeSegmentDistance([x, y], [x0, y0], [x1, y1]) {
  const dx = x1 - x0, dy = y1 - y0;
  const fraction = clampFraction(((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1));
  return Math.hypot(x - x0 - fraction * dx, y - y0 - fraction * dy);
}

/** Shows the state of `brush` in the swatches and the width slider. */
function updateBrushControls() {
  for (const swatch of element.querySelectorAll(".swatch")) swatch.ariaPressed = swatch.dataset.brushColor === brush.color;
  for (const slider of element.querySelectorAll(".brush-width")) slider.value = brush.width;
}

/** Positions the preview canvas over `image`, which is letterboxed in its tile unless it is square. */
function positionPreview(image) {
  const { naturalWidth = image.width, naturalHeight = image.height } = image;
  const tile = image.getBoundingClientRect(), maxDimension = Math.max(naturalWidth, naturalHeight);
  const width = tile.width * naturalWidth / maxDimension, height = tile.height * naturalHeight / maxDimension;
  const left = scrollX + tile.x + (tile.width - width) / 2, top = scrollY + tile.y + (tile.height - height) / 2;
  Object.assign(previewCanvas.style, { left: `${left}px`, top: `${top}px` });
  if (previewCanvas.hidden) Object.assign(previewCanvas, { width, height, hidden: false });
}

/** Appends the pointer position, in percent, to the active stroke, and draws the new segment. */
function extendStroke({ clientX, clientY }) {
  const { startEvent } = activeStroke;
  activeStroke.isDrag ||= Math.hypot(clientX - startEvent.clientX, clientY - startEvent.clientY) > MAX_CLICK_PIXELS;
  const box = previewCanvas.getBoundingClientRect(), lastPoint = activeStroke.points.at(-1);
  const fractions = [(clientX - box.x) / box.width, (clientY - box.y) / box.height];
  const point = fractions.map((fraction) => Math.round(100 * clampFraction(fraction)));
  if (lastPoint && Math.hypot(point[0] - lastPoint[0], point[1] - lastPoint[1]) < MIN_POINT_DISTANCE) return;
  activeStroke.points.push(point);
  const { width, height } = previewCanvas;
  const context = Object.assign(previewCanvas.getContext("2d"), {
    lineCap: "round",
    lineWidth: brush.width * Math.min(width, height) / 100,
    strokeStyle: brush.color === "redraw" ? INPAINT_COLOR : `#${brush.color}`,
  });
  context.beginPath();
  for (const [x, y] of [lastPoint ?? point, point]) context.lineTo(x * width / 100, y * height / 100);
  context.stroke();
}

/** Appends the active stroke to the value. */
function commitStroke() {
  const { points, isDrag, startEvent } = activeStroke, isOnPointCloud = startEvent.target.localName === "canvas";
  activeStroke = null;
  // A new 2-D shape is not visible at a noisy timestep, so seek to the last keyframe.
  if (isOnPointCloud && isDrag) ddim.viewers.get(tabElement.id.replace("tab-", "")).player.seekToIndex(Infinity);
  addStroke(formatStroke(brush.color, brush.width, isOnPointCloud && !isDrag ? points.slice(0, 1) : points));
}

function discardStroke() {
  activeStroke = null;
  previewCanvas.hidden = true;
}

tabElement.addEventListener("pointerdown", (event) => {
  if (event.target.dataset.canvas !== "true" || event.button || activeStroke) return;
  event.target.setPointerCapture(event.pointerId);
  positionPreview(event.target);
  activeStroke = { startEvent: event, points: [], isDrag: false };
  extendStroke(event);
});
// The browser cancels a touch that starts to scroll or zoom the page.
for (const [type, handleEvent] of Object.entries({ pointermove: extendStroke, pointerup: commitStroke, pointercancel: discardStroke })) {
  tabElement.addEventListener(type, (event) => event.pointerId === activeStroke?.startEvent.pointerId && handleEvent(event));
}
tabElement.addEventListener("touchmove", (event) => {
  if (!activeStroke || !event.cancelable) return;
  const isHeld = event.timeStamp - activeStroke.startEvent.timeStamp >= HOLD_MILLISECONDS;
  if (isHeld || document.documentElement.scrollHeight <= innerHeight) event.preventDefault();
}, { passive: false });
for (const type of ["dragstart", "contextmenu"]) tabElement.addEventListener(type, (event) => activeStroke && event.preventDefault());
tabElement.addEventListener("imagechange", clearStrokes); // picker.js dispatches this event.
tabElement.addEventListener("runend", () => { previewCanvas.hidden ||= !activeStroke; });
new ResizeObserver(() => { previewCanvas.hidden ||= !tabElement.offsetParent; }).observe(tabElement);

element.addEventListener("input", ({ target }) => { brush.width = Number(target.value); });
element.addEventListener("click", ({ target }) => {
  const buttonData = target.closest("button")?.dataset ?? {};
  if (buttonData.brushColor) brush.color = buttonData.brushColor;
  if (buttonData.action === "undo") setStrokes(getStrokes().length ? getStrokes().slice(0, -1) : clearedStrokeLists.pop() ?? []);
  if (buttonData.strokes) addStroke(buttonData.strokes);
  if (buttonData.action === "clear") clearStrokes();
  updateBrushControls();
});
// Gradio re-renders the markup on each value change.
new MutationObserver(updateBrushControls).observe(element, { childList: true, subtree: true });
updateBrushControls();
