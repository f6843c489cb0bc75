// Draws the view. Blocks are written straight into pixels: a canvas call for each would take
// seconds at 100,000 of them.

const canvas = document.getElementById("picture");
const pen = canvas.getContext("2d", { willReadFrequently: true }); // keeps the pixels on the CPU
const ORDER = Float64Array.from({ length: data.ticks + 1 }, (_, tick) => tick);
const SPAN_HEIGHT = 17;

const view = { byTime: Boolean(data.times), x: [0, 1], y: [0, 1], found: null, moment: peakTick };
let frame; // the layout and colours of the latest drawing, and which rectangle owns each pixel

const positions = () => (view.byTime ? data.times : ORDER);
const wholeX = () => [0, Math.max(positions()[data.ticks], 1)];
const wholeY = () => [0, Math.max(highestAddress, 64) * 1.02];
const toX = (at) => frame.left + ((at - view.x[0]) / (view.x[1] - view.x[0])) * frame.width;
const toY = (at) => frame.top + ((view.y[1] - at) / (view.y[1] - view.y[0])) * frame.height;
const fromX = (x) => view.x[0] + ((x - frame.left) / frame.width) * (view.x[1] - view.x[0]);
const fromY = (y) => view.y[1] - ((y - frame.top) / frame.height) * (view.y[1] - view.y[0]);
const tickAt = (x) => Math.min(lastAtMost(positions(), fromX(x)), data.ticks - 1);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// Each span takes the first row that is free at its start, so nested ones stack.
const rowEnds = [];
const spanShades = new Map();
const spanRows = [...data.spans]
  .sort((a, b) => a[1] - b[1] || b[2] - a[2])
  .map(([name, start, stop]) => {
    let row = rowEnds.findIndex((end) => end <= start);
    if (row < 0) row = Math.min(rowEnds.length, 3);
    rowEnds[row] = stop;
    if (!spanShades.has(name)) spanShades.set(name, spanShades.size % 2);
    return { name, start, stop, row, shade: spanShades.get(name) };
  });

function layOut() {
  const { width, height } = canvas.getBoundingClientRect();
  const ratio = window.devicePixelRatio;
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  pen.scale(ratio, ratio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const style = getComputedStyle(canvas);
  const top = rowEnds.length * SPAN_HEIGHT + 6;
  const curveHeight = Math.round(height * 0.19);
  const curveTop = Math.round(height) - 22 - curveHeight;
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const size = { width: Math.max(Math.round(width) - 86, 1), height: curveTop - 14 - top };
  frame = { left: 84, top, ...size, curveTop, curveHeight, ratio, colour };
}

// A mix of two "#rrggbb" colours, as an opaque little-endian pixel.
function pixelOf(colour, other, share) {
  let pixel = 0xff000000;
  for (let channel = 0; channel < 3; channel++) {
    const [a, b] = [colour, other].map((hex) => parseInt(hex.substr(1 + 2 * channel, 2), 16));
    pixel |= Math.round(a + (b - a) * share) << (8 * channel);
  }
  return pixel;
}

// Shades vary by block, so that neighbours too small for an edge still tell apart.
function paletteOf(state) {
  const [colour, plot] = [frame.colour(`state${state}`), frame.colour("plot")];
  return {
    fills: [0, 0.15, 0.05, 0.2, 0.1].map((share) => pixelOf(colour, "#ffffff", share)),
    edge: pixelOf(colour, "#000000", 0.25),
    dimmed: pixelOf(colour, plot, 0.85),
  };
}

function drawBlocks() {
  const { ratio } = frame;
  const width = Math.round(frame.width * ratio);
  const height = Math.round(frame.height * ratio);
  const image = pen.createImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  const owners = new Int32Array(width * height).fill(-1);
  const palettes = data.states.map((_, state) => paletteOf(state));
  const [at, xScale] = [positions(), width / (view.x[1] - view.x[0])];
  const yScale = height / (view.y[1] - view.y[0]);
  const roomy = [];
  pixels.fill(pixelOf(frame.colour("plot"), "#000000", 0));

  function paint(i, dimmed) {
    const left = (at[rects.start[i]] - view.x[0]) * xScale;
    const right = (at[rects.stop[i]] - view.x[0]) * xScale;
    const bottom = (view.y[1] - rects.offset[i]) * yScale;
    const top = bottom - rects.nbytes[i] * yScale;
    if (right < 0 || left >= width || bottom < 0 || top >= height) return;
    // Every block gets a pixel, and a pinned one two: however small, it may hold the floor up.
    const x0 = clamp(Math.round(left), 0, width - 1);
    const x1 = clamp(Math.round(right), x0 + 1, width);
    const least = rects.pins[i] ? Math.round(2 * ratio) : 1;
    const y1 = clamp(Math.round(bottom), least, height);
    const y0 = clamp(Math.round(top), 0, y1 - least);
    const palette = palettes[rects.state[i]];
    const fill = dimmed ? palette.dimmed : palette.fills[rects.block[i] % palette.fills.length];
    const edge = !dimmed && x1 - x0 > 3 * ratio && y1 - y0 > 3 * ratio ? palette.edge : fill;
    for (let y = y0; y < y1; y++) {
      const colour = y === y0 ? edge : fill;
      for (let p = y * width + x0, end = y * width + x1; p < end; p++) {
        pixels[p] = colour;
        owners[p] = i;
      }
      if (left >= 0) pixels[y * width + x0] = edge;
    }
    if (!dimmed && x1 - x0 > 44 * ratio && y1 - y0 > 11 * ratio) roomy.push(i);
  }

  // Where blocks share a pixel, matches go over the rest, and pinned blocks over unpinned ones.
  const flags = view.found?.flags;
  if (flags) for (let i = 0; i < count; i++) if (!flags[i]) paint(i, true);
  for (const pinned of [false, true]) {
    for (let i = 0; i < count; i++) {
      if (rects.pins[i] > 0 === pinned && (!flags || flags[i])) paint(i, false);
    }
  }
  pen.putImageData(image, Math.round(frame.left * ratio), Math.round(frame.top * ratio));
  frame.ownerAt = (x, y) => {
    const [column, row] = [(x - frame.left) * ratio, (y - frame.top) * ratio].map(Math.floor);
    const inside = column >= 0 && column < width && row >= 0 && row < height;
    return inside ? owners[row * width + column] : -1;
  };
  pen.fillStyle = "#10151d";
  for (const i of roomy) caption(captionOf(rects.name[i]), boxOf(i));
}

// A rectangle's visible part, as [x, y, width, height].
function boxOf(i) {
  const xs = [rects.start[i], rects.stop[i]].map((tick) => toX(positions()[tick]));
  const ys = [rects.offset[i] + rects.nbytes[i], rects.offset[i]].map(toY);
  const [x0, x1] = xs.map((x) => clamp(x, frame.left, frame.left + frame.width));
  const [y0, y1] = ys.map((y) => clamp(y, frame.top, frame.top + frame.height));
  return [x0, y0, x1 - x0, y1 - y0];
}

function caption(text, [x, y, width, height]) {
  const room = Math.floor((text.length * (width - 8)) / pen.measureText(text).width);
  const shown = room >= text.length ? text : room > 5 ? `${text.slice(0, room - 2)}\u2026` : "";
  pen.fillText(shown, x + 4, y + height / 2 + 1);
}

// Each column shows the most that any tick in it reached, so no peak hides between pixels.
function drawCurves() {
  const { left, width, curveTop, curveHeight } = frame;
  const edges = Array.from({ length: width + 1 }, (_, column) => tickAt(left + column));
  const maxima = (value) =>
    edges.slice(1).map((last, column) => {
      let most = 0;
      for (let tick = edges[column]; tick <= last; tick++) most = Math.max(most, value(tick));
      return most;
    });
  const layers = curves.slice(0, RETAINED).map((curve, state) => [state, maxima((t) => curve[t])]);
  if (peaks[RETAINED])
    layers.unshift([RETAINED, maxima((t) => curves[0][t] + curves[RETAINED][t])]);
  const most = Math.max(64, ...layers[0][1]);
  pen.fillStyle = frame.colour("plot");
  pen.fillRect(left, curveTop, width, curveHeight);
  for (const [state, columns] of layers) {
    pen.fillStyle = frame.colour(`state${state}`);
    pen.beginPath();
    columns.forEach((bytes, column) => {
      pen.rect(left + column, curveTop + curveHeight, 1, (-bytes / most) * curveHeight);
    });
    pen.fill();
  }
  if (view.found) {
    pen.strokeStyle = frame.colour("ink");
    pen.beginPath();
    maxima((tick) => view.found.curve[tick]).forEach((bytes, column) => {
      pen.lineTo(left + column + 0.5, curveTop + curveHeight * (1 - bytes / most));
    });
    pen.stroke();
  }
  axisText(formatBytes(most), curveTop + 4);
  axisText("0", curveTop + curveHeight - 4);
}

function axisText(text, y) {
  pen.fillStyle = frame.colour("faint");
  pen.fillText(text, frame.left - 7 - pen.measureText(text).width, y);
}

function multiples(step, [low, high]) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

function drawAxes() {
  const bytes = 2 ** Math.ceil(Math.log2(((view.y[1] - view.y[0]) * 44) / frame.height));
  const hexadecimal = bytes < view.y[1] / 100; // rounded sizes would all look alike
  for (const address of multiples(Math.max(bytes, 1), view.y)) {
    const text = hexadecimal ? `0x${address.toString(16)}` : formatBytes(address, true);
    axisText(text, toY(address));
  }
  const rough = Math.max(((view.x[1] - view.x[0]) * 100) / frame.width, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
  const bottom = frame.curveTop + frame.curveHeight;
  for (const at of multiples(step, view.x)) {
    const text = view.byTime ? formatTime(at, view.x[1], 12) : formatCount(at);
    const half = pen.measureText(text).width / 2;
    pen.fillRect(Math.round(toX(at)), bottom, 1, 4);
    pen.fillText(text, Math.min(toX(at), frame.left + frame.width - half) - half, bottom + 13);
  }
  pen.save();
  pen.rotate(-Math.PI / 2);
  pen.textAlign = "center";
  pen.fillText("address", -frame.top - frame.height / 2, 6);
  pen.fillText("bytes", -frame.curveTop - frame.curveHeight / 2, 6);
  pen.restore();
  pen.fillText(view.byTime ? "time" : data.times ? "event" : "launch", 0, bottom + 13);
}

function drawSpans() {
  const place = data.times && !view.byTime ? orderOfTime : (at) => at;
  const [bands, ink] = [["band0", "band1"].map(frame.colour), frame.colour("ink")];
  const covered = [];
  for (const { name, start, stop, row, shade } of spanRows) {
    const [x0, x1] = [start, stop].map((at) =>
      clamp(toX(place(at)), frame.left, frame.left + frame.width),
    );
    if (x1 === x0 || x1 < covered[row]) continue;
    covered[row] = x1 + 2;
    const box = [x0, row * SPAN_HEIGHT + 3, Math.max(x1 - x0 - 1, 1), SPAN_HEIGHT - 1];
    pen.fillStyle = bands[shade];
    pen.fillRect(...box);
    pen.fillStyle = ink;
    if (x1 - x0 > 24) caption(name, box);
  }
}

// Lines down both plots. Where they would crowd out the picture, they shrink to a comb.
function drawMoments(ticks, colour, dashes) {
  const columns = new Set(ticks.map((tick) => Math.round(toX(positions()[tick]))));
  const visible = [...columns].filter((x) => x >= frame.left && x <= frame.left + frame.width);
  const crowded = visible.length > frame.width / 14;
  pen.strokeStyle = frame.colour(colour);
  pen.setLineDash(crowded ? [] : dashes);
  pen.beginPath();
  for (const x of visible) {
    pen.moveTo(x + 0.5, frame.top);
    pen.lineTo(x + 0.5, crowded ? frame.top + 5 : frame.curveTop + frame.curveHeight);
  }
  pen.stroke();
  pen.setLineDash([]);
}

function drawFloor() {
  pen.save();
  pen.beginPath();
  pen.rect(frame.left, frame.top, frame.width, frame.height);
  pen.clip();
  pen.beginPath();
  data.floors.forEach(([tick, floor], n) => {
    const stop = data.floors[n + 1]?.[0] ?? data.ticks;
    const [x0, x1] = [tick, stop].map((at) =>
      clamp(toX(positions()[at]), 0, frame.left + frame.width),
    );
    if (floor && x1 > x0) pen.rect(x0, Math.round(toY(floor)) - 4, x1 - x0, 2);
  });
  pen.fillStyle = frame.colour("floor");
  pen.fill();
  pen.restore();
}

function drawChosenMoment() {
  const x = Math.round(toX(positions()[view.moment])) + 0.5;
  if (x < frame.left || x > frame.left + frame.width + 1) return;
  drawMoments([view.moment], "ink", []);
  const text = view.moment === peakTick ? "peak" : "here";
  const beside = x > frame.left + frame.width - 40 ? -4 - pen.measureText(text).width : 4;
  pen.fillStyle = frame.colour("ink");
  pen.fillText(text, x + beside, frame.curveTop - 7);
}

function draw() {
  layOut();
  drawBlocks();
  drawCurves();
  drawAxes();
  drawSpans();
  drawFloor();
  drawMoments(data.resets, "ink", [2, 3]);
  drawMoments(
    data.refusals.map(([tick]) => tick),
    "alarm",
    [],
  );
  if (count) drawChosenMoment();
}
