// Finds the blocks that a query or a chosen group stands for.

const normalised = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();

// Every text that the page shows for a block, apart from its stack.
const searchedTexts = remembering(() =>
  allTraits.map((it) => {
    const modules = it.module.split(".").map((_, n, steps) => steps.slice(0, n + 1).join("."));
    const states = [data.states[it.state]];
    if (it.state === RETAINED) states.push(RETAINED_GROUP);
    const own = [it.name, it.label, it.site, it.role, it.pinner, it.pinnedBy, it.pinnedAt];
    return [...own, it.line, it.pinLine, ...modules, ...states].filter(Boolean).map(normalised);
  }),
);

// A query in quotes must be a whole text, or the whole of a path's end: "leak.py:8" does not find
// leak.py:80. A quote that is still open is being typed, and counts for nothing.
function testOf(query) {
  const [, opened, inside, closed] = /^(["'\u201c\u2018]?)(.*?)(["'\u201d\u2019]?)$/.exec(query);
  const wanted = inside.trim();
  if (!opened) return (text) => text.includes(query);
  if (!closed) return (text) => text.includes(wanted);
  return (text) => text === wanted || text === query || text.endsWith(`/${wanted}`);
}

// The indices of the traits that a query finds, in their own texts or in any frame of their stacks.
function traitsMatching(query) {
  const fits = testOf(normalised(query));
  const framesFit = frames.map((it) => [it.text, it.site, it.name].map(normalised).some(fits));
  const callsFit = [false]; // a caller comes before its calls
  for (const [caller, frame] of data.calls.slice(1)) {
    callsFit.push(callsFit[caller] || framesFit[frame]);
  }
  const texts = searchedTexts();
  return [...allTraits.keys()].filter((n) => callsFit[allTraits[n].call] || texts[n].some(fits));
}

// The rectangles with these traits: as a list and as flags, with their bytes at each tick, and one
// rectangle for each block in the order that they begin.
function matchesOf(members) {
  const wanted = new Uint8Array(allTraits.length);
  for (const n of members) wanted[n] = 1;
  const list = rectanglesWhere((i) => wanted[rects.traits[i]]);
  const flags = new Uint8Array(count);
  const firsts = new Map();
  for (const i of list) {
    flags[i] = 1;
    if (!firsts.has(rects.block[i])) firsts.set(rects.block[i], i);
  }
  const blocks = [...firsts.values()].sort((i, j) => rects.start[i] - rects.start[j]);
  const curve = curveOf(list);
  return { list, flags, blocks, curve, peakTick: indexOfMost(curve) };
}
