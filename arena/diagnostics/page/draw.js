// The picture: spans and marks on top, then blocks by address, then the curve of bytes.

const canvas = document.getElementById("picture");
const pen = canvas.getContext("2d", { willReadFrequently: true }); // keeps the pixels on the CPU
const [SPAN_HEIGHT, MARK_HEIGHT, MOST_SPAN_ROWS] = [17, 14, 6];
const refusalTicks = data.refusals.map(({ tick }) => tick);

let plot; // the layout and colours of the latest drawing, and which rectangle owns each pixel

const toX = (at) => plot.left + ((at - view.x[0]) / (view.x[1] - view.x[0])) * plot.width;
const toY = (at) => plot.top + ((view.y[1] - at) / (view.y[1] - view.y[0])) * plot.height;
const fromX = (x) => view.x[0] + ((x - plot.left) / plot.width) * (view.x[1] - view.x[0]);
const fromY = (y) => view.y[1] - ((y - plot.top) / plot.height) * (view.y[1] - view.y[0]);
const xOfTick = (tick) => toX(positions()[tick]);
const tickAt = (x) => clamp(lastAtMost(positions(), fromX(x)), 0, data.ticks - 1);
const insideX = (x) => clamp(x, plot.left, plot.left + plot.width);

// Each track has a row for each depth. What does not fit shares the last row.
const spans = [];
let spanRows = 0;
{
  const shades = new Map();
  for (const [thread, own] of data.tracks) {
    const firstRow = spanRows;
    for (const [name, start, stop, depth] of own) {
      if (!shades.has(name)) shades.set(name, shades.size % 2);
      const row = Math.min(firstRow + depth, MOST_SPAN_ROWS - 1);
      spanRows = Math.max(spanRows, row + 1);
      spans.push({ name, start, stop, thread, row, shade: shades.get(name) });
    }
  }
}

function spanBox({ start, stop, row }) {
  const place = isPlan || view.byTime ? (at) => at : orderOfTime;
  const [x0, x1] = [insideX(toX(place(start))), insideX(toX(place(stop)))];
  return [x0, row * SPAN_HEIGHT, x1 - x0, SPAN_HEIGHT - 1];
}

// A rectangle's visible part, as [x, y, width, height].
function boxOf(i) {
  const [x0, x1] = [rects.start[i], rects.stop[i]].map((tick) => insideX(xOfTick(tick)));
  const [y0, y1] = [endOf(i), rects.offset[i]].map((at) =>
    clamp(toY(at), plot.top, plot.top + plot.height),
  );
  return [x0, y0, x1 - x0, y1 - y0];
}

function layOut() {
  const [width, height, ratio] = [canvas.clientWidth, canvas.clientHeight, window.devicePixelRatio];
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  pen.scale(ratio, ratio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const style = getComputedStyle(canvas);
  const colour = (variable) => style.getPropertyValue(variable).trim();
  const [left, top] = [62, spanRows * SPAN_HEIGHT + MARK_HEIGHT];
  const curveHeight = Math.round(height * 0.18);
  const curveTop = height - 22 - curveHeight;
  const size = { width: Math.max(width - left - 6, 1), height: Math.max(curveTop - 16 - top, 8) };
  plot = { left, top, ...size, curveTop, curveHeight, bottom: height - 22, ratio, colour };
}

function drawBlocks() {
  const { ratio } = plot;
  const [width, height] = [plot.width, plot.height].map((size) => Math.round(size * ratio));
  const colours = colourNames.map((_, colour) => plot.colour(colourVariable(colour)));
  const { image, owners, roomy } = paintBlocks(
    width,
    height,
    ratio,
    colours,
    plot.colour("--plot"),
  );
  pen.putImageData(image, Math.round(plot.left * ratio), Math.round(plot.top * ratio));
  plot.ownerAt = (x, y) => {
    const [column, row] = [(x - plot.left) * ratio, (y - plot.top) * ratio].map(Math.floor);
    const inside = column >= 0 && column < width && row >= 0 && row < height;
    return inside ? owners[row * width + column] : -1;
  };
  pen.fillStyle = plot.colour("--caption");
  for (const i of roomy) {
    const { label, module, line } = traitsOf(i);
    caption(label || module || line, boxOf(i));
  }
}

function caption(text, [x, y, width, height]) {
  const room = Math.floor((text.length * (width - 8)) / pen.measureText(text).width);
  const fits = room >= text.length;
  if (!fits && room <= 5) return;
  // The end of a dotted path says more than its start.
  const cut = text.includes(".")
    ? `\u2026${text.slice(2 - room).replace(/^\./, "")}`
    : `${text.slice(0, room - 2)}\u2026`;
  pen.fillText(fits ? text : cut, x + 4, y + height / 2 + 1, width - 5);
}

// Each column shows the most that any tick in it reached, so no peak hides between pixels.
function drawCurves() {
  const { left, width, curveTop, curveHeight, bottom } = plot;
  const edges = Array.from({ length: width + 1 }, (_, column) => tickAt(left + column));
  const maxima = (curve) =>
    edges.slice(1).map((last, column) => {
      let most = 0;
      for (let tick = edges[column]; tick <= last; tick++)
        if (curve[tick] > most) most = curve[tick];
      return most;
    });
  const stacked = layers.map(({ colour, curve }) => [colour, maxima(curve)]).reverse();
  const most = Math.max(64, ...(stacked[0]?.[1] ?? []));
  pen.fillStyle = plot.colour("--plot");
  pen.fillRect(left, curveTop, width, curveHeight);
  for (const [colour, columns] of stacked) {
    pen.fillStyle = plot.colour(colourVariable(colour));
    pen.beginPath();
    columns.forEach((bytes, x) => pen.rect(left + x, bottom, 1, (-bytes / most) * curveHeight));
    pen.fill();
  }
  if (matches) {
    pen.strokeStyle = plot.colour("--ink");
    pen.beginPath();
    maxima(matches.curve).forEach((bytes, x) => {
      pen.lineTo(left + x + 0.5, bottom - (curveHeight * bytes) / most);
    });
    pen.stroke();
  }
  axisText(formatBytes(most), curveTop + 4);
  axisText("in use", curveTop + curveHeight / 2);
  axisText("0", bottom - 4);
}

function axisText(text, y) {
  pen.fillStyle = plot.colour("--faint");
  pen.fillText(text, Math.max(plot.left - 6 - pen.measureText(text).width, 0), y, plot.left - 4);
}

function multiples(step, [low, high]) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

function drawAxes() {
  const bytes = 2 ** Math.ceil(Math.log2(((view.y[1] - view.y[0]) * 36) / plot.height));
  const hexadecimal = bytes < view.y[1] / 100; // rounded sizes would all look alike
  for (const address of multiples(Math.max(bytes, 1), view.y)) {
    const text = hexadecimal ? `0x${address.toString(16)}` : formatBytes(address, true);
    if (toY(address) > plot.top + 6) axisText(text, toY(address));
  }
  axisText("address", plot.top - 6);
  axisText(view.byTime ? "time" : isPlan ? "launch" : "event", plot.bottom + 13);
  const rough = Math.max(((view.x[1] - view.x[0]) * 80) / plot.width, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
  for (const at of multiples(step, view.x)) {
    const text = view.byTime ? formatTime(at, view.x[1], 12) : formatCount(at);
    const { width } = pen.measureText(text);
    const x = clamp(toX(at) - width / 2, plot.left, plot.left + plot.width - width);
    pen.fillRect(Math.round(toX(at)), plot.bottom, 1, 4);
    pen.fillText(text, x, plot.bottom + 13);
  }
}

function drawSpans() {
  const [bands, ink] = [["--band0", "--band1"].map(plot.colour), plot.colour("--ink")];
  const covered = [];
  for (const span of spans) {
    const [x, y, width, height] = spanBox(span);
    if (!width || (width < 2 && Math.abs(x - covered[span.row]) < 2)) continue;
    covered[span.row] = x + width;
    pen.fillStyle = bands[span.shade];
    pen.fillRect(x, y, Math.max(width - 1, 1), height);
    pen.fillStyle = ink;
    if (width > 24) caption(span.name, [x, y, width, height]);
  }
}

function drawLine(x, dashes = []) {
  pen.setLineDash(dashes);
  pen.beginPath();
  pen.moveTo(x + 0.5, plot.top);
  pen.lineTo(x + 0.5, plot.bottom);
  pen.stroke();
  pen.setLineDash([]);
}

// A pointer above the blocks for each tick, and a line down the picture unless the lines would
// crowd it out. Gives whether there are lines.
function drawMarks(ticks, variable, dashes) {
  const columns = new Set(ticks.map((tick) => Math.round(xOfTick(tick))));
  const visible = [...columns].filter((x) => x === insideX(x));
  const lined = visible.length <= plot.width / 24;
  const half = visible.length <= plot.width / 10 ? 4.5 : 1;
  pen.strokeStyle = pen.fillStyle = plot.colour(variable);
  for (const x of visible) {
    pen.beginPath();
    pen.moveTo(x + 0.5, plot.top);
    pen.lineTo(x + 0.5 - half, plot.top - 9);
    pen.lineTo(x + 0.5 + half, plot.top - 9);
    pen.fill();
    if (lined) drawLine(x, dashes);
  }
  return lined;
}

// The line lies a little above the floor, so that it does not hide a thin block that holds it up.
const floorLineY = (floor) => Math.round(toY(floor)) - 3;

function drawFloor() {
  pen.fillStyle = plot.colour("--floor");
  data.floors.forEach(([tick, floor], n) => {
    if (!floor || floor < view.y[0] || floor > view.y[1]) return;
    const [x0, x1] = [tick, floorTicks[n + 1] ?? data.ticks].map((it) => insideX(xOfTick(it)));
    if (x1 > x0) pen.fillRect(x0, floorLineY(floor) - 1, x1 - x0, 2);
  });
}

function drawChoice() {
  const x = Math.round(xOfTick(view.moment));
  pen.strokeStyle = pen.fillStyle = plot.colour("--ink");
  if (x === insideX(x)) {
    if (!refusalTicks.includes(view.moment)) drawLine(x);
    const text = view.moment === peakTick ? "peak" : "here";
    const beside = x > plot.left + plot.width - 40 ? -4 - pen.measureText(text).width : 4;
    pen.fillText(text, x + beside, plot.curveTop - 8);
  }
  pen.lineWidth = 2;
  for (const i of view.subject ? describeSubject(...view.subject).outlined : []) {
    const [left, top, width, height] = boxOf(i);
    if (width && height) pen.strokeRect(left - 1, top - 1, width + 2, height + 2);
  }
}

function draw() {
  layOut();
  drawBlocks();
  drawCurves();
  drawAxes();
  drawSpans();
  drawFloor();
  plot.resetsLined = drawMarks(data.resets, "--faint", [2, 3]);
  plot.refusalsLined = drawMarks(refusalTicks, "--alarm", []);
  drawChoice();
}

let pendingDraw = null;
function redraw() {
  hideTip();
  pendingDraw ??= requestAnimationFrame(() => {
    pendingDraw = null;
    if (canvas.clientWidth) draw();
  });
}
