// Draws a point cloud, with its density, vector field and trajectories, on a canvas.

const CANVAS_SIZE = 1000;
const FIXED_POINT_SCALE = 1000; // encoder.py sends arrays as int16 in units of 0.001.
const MARKER_SCALE = 1.4; // Enlarges markers and lines, since a panel is smaller on screen than on a slide.

/** Draws `panel` on `canvas`, in the colors of the current theme. */
function drawPointCloud(canvas, panel, assets) {
  const context = canvas.getContext("2d"), computedStyle = getComputedStyle(canvas), style = POINT_CLOUD_STYLE;
  const getColor = (name) => computedStyle.getPropertyValue(`--${name}`);
  const decodeArray = (key) => new Int16Array(decodeBase64(assets.get(key) ?? "").buffer);
  const [points, trails, arrows] = [panel.points, panel.trails, panel.arrows].map(decodeArray);
  const scale = CANVAS_SIZE / 2 / (FIXED_POINT_SCALE * panel.extent);
  /** Returns the canvas coordinates of point `index` of the flat array `xy`. */
  const projectPoint = (xy, index) => [CANVAS_SIZE / 2 + scale * xy[2 * index], CANVAS_SIZE / 2 - scale * xy[2 * index + 1]];
  const getTrailPoint = (trail, frame) => projectPoint(trails, frame * panel.trail_count + trail);
  const drawCircle = (center, radius, colorName) => {
    context.fillStyle = getColor(colorName);
    context.beginPath();
    context.arc(...center, MARKER_SCALE * radius, 0, 2 * Math.PI);
    context.fill();
  };
  const drawPolyline = (vertices, width, colorName, dashPattern = []) => {
    Object.assign(context, { strokeStyle: getColor(colorName), lineWidth: MARKER_SCALE * width, lineJoin: "round" });
    context.setLineDash(dashPattern);
    context.beginPath();
    for (const vertex of vertices) context.lineTo(...vertex);
    context.stroke();
  };

  context.clearRect(0, 0, CANVAS_SIZE, CANVAS_SIZE);
  context.drawImage(renderDensity(decodeArray(panel.density), getColor("density")), 0, 0, CANVAS_SIZE, CANVAS_SIZE);
  context.globalAlpha = style.arrow_opacity;
  for (let i = 0; i < arrows.length / 4; i++) {
    const [x, y] = projectPoint(arrows, 2 * i), dx = scale * arrows[4 * i + 2] / 2, dy = -scale * arrows[4 * i + 3] / 2;
    const tip = [x + dx, y + dy], angle = Math.atan2(dy, dx);
    const headSize = Math.min(MARKER_SCALE * style.arrow_head, Math.hypot(dx, dy));
    const getHeadCorner = (offset) => [tip[0] - headSize * Math.cos(angle + offset), tip[1] - headSize * Math.sin(angle + offset)];
    drawPolyline([[x - dx, y - dy], tip, getHeadCorner(0.5), tip, getHeadCorner(-0.5)], style.arrow, "muted");
  }
  context.globalAlpha = style.point_opacity;
  for (let i = 0; i < points.length / 2; i++) drawCircle(projectPoint(points, i), style.point, panel.color);

  const lastFrame = panel.visible_frame_count - 1;
  context.globalAlpha = style.trail_opacity;
  for (let trail = 0; trail < panel.trail_count; trail++) {
    const vertices = Array.from({ length: panel.visible_frame_count }, (_, frame) => getTrailPoint(trail, frame));
    drawPolyline(vertices, style.trail, panel.color);
  }
  context.globalAlpha = 1;
  // Each x0 prediction is a cross, joined to the last point of its trail by a dashed line.
  for (let trail = 0; trail < panel.x0_predictions.length / 2; trail++) {
    const [x, y] = projectPoint(panel.x0_predictions, trail), dx = MARKER_SCALE * style.x0_prediction;
    drawPolyline([getTrailPoint(trail, lastFrame), [x, y]], style.trail, "foreground", [4, 7]);
    for (const dy of [dx, -dx]) drawPolyline([[x - dx, y - dy], [x + dx, y + dy]], 2 * style.trail, "foreground");
  }
  for (let trail = 0; trail < panel.trail_count; trail++) {
    drawCircle(getTrailPoint(trail, 0), style.start + style.start_outline / 2, "foreground");
    drawCircle(getTrailPoint(trail, 0), style.start - style.start_outline / 2, "background");
    drawCircle(getTrailPoint(trail, lastFrame), style.current_point, "foreground");
  }
}

/** Returns a square canvas filled with `color`, whose alpha channel is `density`. */
function renderDensity(density, color) {
  const size = Math.sqrt(density.length), mask = new ImageData(size, size);
  for (const [i, value] of density.entries()) mask.data[4 * i + 3] = 255 * value / FIXED_POINT_SCALE;
  const context = new OffscreenCanvas(size, size).getContext("2d");
  context.putImageData(mask, 0, 0);
  Object.assign(context, { globalCompositeOperation: "source-in", fillStyle: color });
  context.fillRect(0, 0, size, size);
  return context.canvas;
}
