// The timeline's data, and the questions that the page asks of it.

const data = JSON.parse(document.getElementById("data").textContent);
const rects = data.rectangles;
const count = rects.block.length;
const RETAINED = 3;
const ENDINGS = ["", "freed", "killed by a reset", "released by a reset", "there at the end"];

function formatBytes(bytes, exact = false) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let unit = 0;
  for (; bytes >= 1024 && unit < units.length - 1; unit++) bytes /= 1024;
  return `${unit && !exact ? bytes.toFixed(1) : Number(bytes.toFixed(3))} ${units[unit]}`;
}

// `scale` chooses the unit, so that the ticks of one axis share it.
function formatTime(nanoseconds, scale = nanoseconds, digits = 4) {
  const units = [
    [1e9, "s"],
    [1e6, "ms"],
    [1e3, "\u00b5s"],
  ];
  const [size, unit] = units.find(([size]) => scale >= size) ?? [1, "ns"];
  return `${Number((nanoseconds / size).toPrecision(digits))} ${unit}`;
}

const formatCount = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;
const labelOf = (name) => data.names[name]?.[0] ?? "";
const siteOf = (name) => data.names[name]?.[1] ?? "";
const shortSiteOf = (name) => siteOf(name).split("/").slice(-2).join("/");
const captionOf = (name) => labelOf(name) || siteOf(name).split("/").pop();
const pinnerOf = (i, site) =>
  [labelOf(rects.pinner[i]), site(rects.pinner[i])].filter(Boolean).join(" at ");

// The index of the last entry of a sorted list that is at most `value`; 0 if there is none.
function lastAtMost(sorted, value) {
  let low = 0;
  for (let high = sorted.length - 1; low < high;) {
    const middle = (low + high + 1) >> 1;
    if (sorted[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}

// Where a time falls among the ticks, as a fraction.
function orderOfTime(time) {
  const tick = Math.min(lastAtMost(data.times, time), data.ticks - 1);
  return tick + (time - data.times[tick]) / (data.times[tick + 1] - data.times[tick] || 1);
}

// A curve is built as its changes, and then summed.
function addTo(curve, i) {
  curve[rects.start[i]] += rects.nbytes[i];
  curve[rects.stop[i]] -= rects.nbytes[i];
}

function accumulate(curve) {
  for (let tick = 1; tick <= data.ticks; tick++) curve[tick] += curve[tick - 1];
}

// curves[state][tick]: the bytes in that state. Pinned bytes count as live too, and deferred as both.
const curves = data.states.map(() => new Float64Array(data.ticks + 1));
let highestAddress = 0;
for (let i = 0; i < count; i++) {
  const state = rects.state[i];
  for (let curve = state === RETAINED ? RETAINED : 0; curve <= state; curve++)
    addTo(curves[curve], i);
  highestAddress = Math.max(highestAddress, rects.offset[i] + rects.nbytes[i]);
}
curves.forEach(accumulate);
const peaks = curves.map((curve) => curve.reduce((most, bytes) => Math.max(most, bytes), 0));
const peakTick = curves[0].indexOf(peaks[0]);

function describeTick(tick) {
  if (!data.times) {
    return tick < data.ticks - 1
      ? `launch ${formatCount(tick)}, ${data.tick_names[tick]}`
      : "the end";
  }
  return formatTime(data.times[tick], data.times[tick], 6);
}

function spansAt(tick) {
  const at = data.times ? data.times[tick] : tick;
  return data.spans.filter(([, start, stop]) => start <= at && at < stop).map(([name]) => name);
}

// The blocks at one tick, grouped by label, line, pinner and state; largest first.
function holdersAt(tick) {
  const groups = new Map();
  for (let i = 0; i < count; i++) {
    if (rects.start[i] > tick || rects.stop[i] <= tick) continue;
    const key = `${rects.name[i]} ${rects.pinner[i]} ${rects.state[i]}`;
    if (!groups.has(key)) groups.set(key, { example: i, nbytes: 0, blocks: 0 });
    groups.get(key).nbytes += rects.nbytes[i];
    groups.get(key).blocks++;
  }
  return [...groups.values()].sort((a, b) => b.nbytes - a.nbytes);
}

// A flag for each rectangle, and their bytes at each tick. A query in double quotes must be a whole
// label or line.
function matching(query) {
  const wanted = query.toLowerCase();
  const whole = /^"(.*)"$/s.exec(wanted)?.[1];
  const fits = (text) => (whole ? text === whole : text.includes(wanted));
  const names = new Set();
  for (const [name, texts] of Object.entries(data.names)) {
    if (texts.some((text) => text && fits(text.toLowerCase()))) names.add(Number(name));
  }
  const flags = new Uint8Array(count);
  const blocks = new Map();
  const curve = new Float64Array(data.ticks + 1);
  for (let i = 0; i < count; i++) {
    flags[i] = names.has(rects.name[i]) || (rects.pins[i] > 0 && names.has(rects.pinner[i]));
    if (!flags[i]) continue;
    blocks.set(rects.block[i], rects.nbytes[i]);
    addTo(curve, i);
  }
  accumulate(curve);
  let nbytes = 0;
  for (const size of blocks.values()) nbytes += size;
  return { flags, curve, blocks: blocks.size, nbytes };
}

// The first and last rectangles of the life that rectangle `i` is a part of.
function lifeOf(i) {
  const retained = rects.state[i] === RETAINED;
  const parts = [];
  for (let j = 0; j < count; j++) {
    if (rects.block[j] === rects.block[i] && (rects.state[j] === RETAINED) === retained)
      parts.push(j);
  }
  return [parts[0], parts.at(-1)];
}
