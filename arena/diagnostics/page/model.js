// The recording's data, and what was in the arena at any tick.

const data = JSON.parse(document.getElementById("data").textContent);
const rects = data.rectangles; // columns: a rectangle is an index into each of them
const count = rects.block.length;
const isPlan = !data.times;
const [LIVE, PINNED, DEFERRED, RETAINED] = [0, 1, 2, 3];
const NOTED_ROLES = ["parameters", "optimizer state", "gradients"];

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const sumOf = (list, value) => list.reduce((sum, item) => sum + value(item), 0);

// The first index of the largest value.
function indexOfMost(values) {
  let best = 0;
  for (let n = 1; n < values.length; n++) if (values[n] > values[best]) best = n;
  return best;
}

// The index of the last entry of a sorted list that is at most `value`; -1 if there is none.
function lastAtMost(sorted, value) {
  let low = -1;
  for (let high = sorted.length - 1; low < high;) {
    const middle = (low + high + 1) >> 1;
    if (sorted[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}

// Keeps a function's latest results, by its arguments.
function remembering(compute, most = 16) {
  const results = new Map();
  return (...args) => {
    const key = args.join("\n");
    if (!results.has(key)) {
      if (results.size >= most) results.delete(results.keys().next().value);
      results.set(key, compute(...args));
    }
    return results.get(key);
  };
}

// ---- Names ----

const textOf = (number) => data.texts[number] ?? "";
const fileOf = (site) => site.slice(0, site.lastIndexOf(":"));

// Each file goes by the shortest end of its path that no other file has.
const shortFiles = (() => {
  const files = new Set(data.frames.map(([file]) => textOf(file)));
  for (const [, , , site, , , , pinnedAt] of data.traits) {
    files.add(fileOf(textOf(site))).add(fileOf(textOf(pinnedAt)));
  }
  const endsOf = (file) => file.split("/").map((_, n, parts) => parts.slice(-n - 1).join("/"));
  const uses = new Map();
  for (const end of [...files].flatMap(endsOf)) uses.set(end, (uses.get(end) ?? 0) + 1);
  const shortest = (file) => endsOf(file).find((end) => uses.get(end) === 1) ?? file;
  return new Map([...files].map((file) => [file, shortest(file)]));
})();
const shortSite = (site) => shortFiles.get(fileOf(site)) + site.slice(fileOf(site).length);

const frames = data.frames.map(([file, line, name, library]) => {
  const site = `${textOf(file)}:${line}`;
  return { site, library, name: textOf(name), text: `${textOf(name)} (${shortSite(site)})` };
});

// A call's frames, innermost first.
function stackOf(call) {
  const stack = [];
  for (; call; call = data.calls[call][0]) stack.push(frames[data.calls[call][1]]);
  return stack;
}

// A colour stands for a state or, where tracking has given one, for a role.
const colourNames = [...data.states];
function colourOf(state, role) {
  if (state === RETAINED || !NOTED_ROLES.includes(role)) return state;
  if (!colourNames.includes(role)) colourNames.push(role);
  return colourNames.indexOf(role);
}

// What rectangles can be grouped by. Many rectangles share one of these records.
const allTraits = data.traits.map(([state, call, ...numbers]) => {
  const [label, site, module, role, pinnedBy, pinnedAt] = numbers.map(textOf);
  const [line, pinLine] = [site, pinnedAt].map(shortSite);
  const pinner = [pinnedBy, pinLine].filter(Boolean).join(" at ");
  const name = [label, line].filter(Boolean).join(" from ") || module || "unlabelled memory";
  const colour = colourOf(state, role);
  return {
    state,
    call,
    label,
    site,
    line,
    module,
    role,
    pinnedBy,
    pinnedAt,
    pinLine,
    pinner,
    name,
    colour,
  };
});
const traitsOf = (i) => allTraits[rects.traits[i]];
const isRetained = (i) => traitsOf(i).state === RETAINED;
const endOf = (i) => rects.offset[i] + rects.nbytes[i];
const bytesOf = (list) => sumOf(list, (i) => rects.nbytes[i]);

function colourVariable(colour) {
  if (colour < data.states.length) return `--state${colour}`;
  return `--role${NOTED_ROLES.indexOf(colourNames[colour])}`;
}

// ---- Rectangles ----

function rectanglesWhere(test) {
  const found = [];
  for (let i = 0; i < count; i++) if (test(i)) found.push(i);
  return found;
}

const isThereAt = (i, tick) => rects.start[i] <= tick && tick < rects.stop[i];
const rectanglesAt = remembering((tick) => rectanglesWhere((i) => isThereAt(i, tick)));
const byAddress = (list) => [...list].sort((i, j) => rects.offset[i] - rects.offset[j]);

// A block's rectangles follow one another as its state changes. Its retained bytes are apart.
const firstPart = new Int32Array(count);
const lastPart = new Int32Array(count); // by first part
{
  const open = new Map();
  for (let i = 0; i < count; i++) {
    firstPart[i] = open.get(rects.block[i]) ?? i;
    lastPart[firstPart[i]] = i;
    if (rects.ending[i]) open.delete(rects.block[i]);
    else open.set(rects.block[i], firstPart[i]);
  }
}
const lifeOf = (i) => [rects.start[firstPart[i]], rects.stop[lastPart[firstPart[i]]]];

// ---- Curves ----

// The bytes of some rectangles at each tick.
function curveOf(list) {
  const curve = new Float64Array(data.ticks + 1);
  for (const i of list) {
    curve[rects.start[i]] += rects.nbytes[i];
    curve[rects.stop[i]] -= rects.nbytes[i];
  }
  for (let tick = 1; tick <= data.ticks; tick++) curve[tick] += curve[tick - 1];
  return curve;
}

const curveOfStates = (...states) =>
  curveOf(rectanglesWhere((i) => states.includes(traitsOf(i).state)));
const liveCurve = curveOfStates(LIVE, PINNED, DEFERRED);
const pinnedCurve = curveOfStates(PINNED, DEFERRED);
const retainedCurve = curveOfStates(RETAINED);
const peakTick = indexOfMost(liveCurve);
const highestAddress = rects.offset.reduce((most, _, i) => Math.max(most, endOf(i)), 0);

// The layers of the stacked curve, lowest first, each with the bytes up to its top. The most
// lasting lie lowest.
const layers = [];
for (const name of [
  ...NOTED_ROLES,
  ...[DEFERRED, PINNED, LIVE, RETAINED].map((n) => data.states[n]),
]) {
  const colour = colourNames.indexOf(name);
  const own = rectanglesWhere((i) => traitsOf(i).colour === colour);
  if (!own.length) continue;
  const [curve, below] = [curveOf(own), layers.at(-1)?.curve];
  if (below) for (let tick = 0; tick < data.ticks; tick++) curve[tick] += below[tick];
  layers.push({ colour, curve });
}

// ---- Moments ----

// Where a time falls among the ticks, as a fraction.
function orderOfTime(time) {
  const tick = Math.min(lastAtMost(data.times, time), data.ticks - 1);
  return tick + (time - data.times[tick]) / (data.times[tick + 1] - data.times[tick] || 1);
}

function describeTick(tick) {
  if (!isPlan) return formatTime(data.times[tick]);
  if (tick >= data.ticks - 1) return "the end";
  return `launch ${formatCount(tick)} (${data.tick_names[tick]})`;
}

// A tick, and the spans that it falls in.
function describeMoment(tick) {
  const at = isPlan ? tick : data.times[tick];
  const around = data.tracks.flatMap(([, spans]) =>
    spans.filter(([, start, stop]) => start <= at && at < stop).map(([name]) => name),
  );
  const names = [...new Set(around)].slice(0, 3).join(", ");
  return describeTick(tick) + (names && ` in ${names}`);
}
