// What the reader has chosen. The controls, the tables and the picture are all drawn from `view`,
// so they cannot disagree, and the browser's history keeps it for Back and for a reload.

const ORDER = Float64Array.from({ length: data.ticks + 1 }, (_, tick) => tick);
const positions = () => (view.byTime ? data.times : ORDER);
const wholeX = () => [0, Math.max(positions()[data.ticks], 1)];
const wholeY = () => [0, Math.max(highestAddress, 64) * 1.03];

const view = {
  by: groupingNames[0] ?? "state",
  byTime: !isPlan,
  x: null, // the visible times or ticks
  y: null, // the visible addresses
  moment: peakTick,
  query: "",
  group: null, // a chosen row, as { key, title, members }; it takes the place of the query
  subject: null, // what the details are about, as [kind, number]: see SUBJECTS
  reset: costliestReset(),
  refusal: data.refusals.length - 1, // the last is the one that a program did not get over
  opened: {}, // by key, the rows of a tree that were opened or closed by hand
  rows: 12, // the most that the holders list under one parent
  wholeStacks: false,
};
let matches = null; // of the query or the group: see matchesOf

// A file may be written again between two visits, and then the old view is not about it.
const FINGERPRINT = [data.ticks, count, allTraits.length, data.times?.at(-1)].join();

function restoreView() {
  const saved = history.state?.fingerprint === FINGERPRINT ? history.state.view : {};
  update({ x: wholeX(), y: wholeY(), query: "", ...saved });
}

// Browsers refuse more than a few changes of the history a second.
let pendingSave = null;
function saveView() {
  pendingSave ??= setTimeout(() => {
    pendingSave = null;
    history.replaceState({ fingerprint: FINGERPRINT, view }, "");
  }, 100);
}

function update(changes) {
  Object.assign(view, changes);
  if ("query" in changes) {
    const members = view.group?.members ?? (view.query.trim() && traitsMatching(view.query));
    matches = members ? matchesOf(members) : null;
  }
  if (Object.keys(changes).some((name) => name !== "x" && name !== "y")) renderPage();
  redraw();
  saveView();
}

// ---- Zooming ----

function within([low, high], [, end], least) {
  const size = clamp(high - low, Math.min(least, end), end);
  const start = clamp((low + high - size) / 2, 0, end - size);
  return [start, start + size];
}

function show(x, y) {
  update({ x: within(x, wholeX(), view.byTime ? 200 : 4), y: within(y, wholeY(), 256) });
}

const showAll = () => show(wholeX(), wholeY());
const middleOf = ([low, high]) => (low + high) / 2;
const scaled = (range, factor, around = middleOf(range)) =>
  range.map((at) => around + (at - around) * factor);
const shifted = (range, share) => range.map((at) => at + (range[1] - range[0]) * share);
const zoom = (factor) => show(scaled(view.x, factor), view.y);
const zoomAddresses = (factor) => show(view.x, scaled(view.y, factor));
const placeOf = (tick) => positions()[clamp(tick, 0, data.ticks)];

// Frames some rectangles, with a margin that shows their neighbours.
function showRectangles(list) {
  if (!list.length) return;
  let [start, stop, low, high] = [Infinity, 0, Infinity, 0];
  for (const i of list) {
    start = Math.min(start, rects.start[i]);
    stop = Math.max(stop, rects.stop[i]);
    low = Math.min(low, rects.offset[i]);
    high = Math.max(high, endOf(i));
  }
  const margin = list.length > 1 ? 1.3 : 3;
  show(scaled([start, stop].map(placeOf), margin), scaled([low, high], margin));
}

// ---- Choosing ----

const search = (query) => update({ query, group: null });
const clearChoice = () => update({ query: "", group: null, subject: null });

// Picks a group out in the picture, and frames the blocks that it has at `tick`. A second time
// undoes that.
function chooseGroup(key, title, members, tick) {
  if (view.group?.key === key && view.moment === tick) {
    clearChoice();
    return showAll();
  }
  const subject = tick === view.moment ? view.subject : null;
  update({ group: { key, title, members }, query: "", moment: tick, subject });
  showRectangles(rectanglesAt(tick).filter((i) => matches.flags[i]));
}

// Makes something the subject of the details, and moves to its moment.
function chooseSubject(subject, tick = view.moment) {
  const [kind, number] = subject;
  const stepper = kind === "reset" || kind === "refusal" ? { [kind]: number } : {};
  update({ subject, moment: SUBJECTS[kind].moment(number, tick), ...stepper });
}

// Frames the matches, at the moment when they hold the most.
function showMatches() {
  if (!matches?.list.length) return;
  const only = matches.blocks.length === 1 ? ["block", matches.blocks[0]] : null;
  update({ moment: matches.peakTick, subject: only });
  showRectangles(matches.list);
}

// Goes to the next match or, with no matches, to the next block up at this moment.
function stepThroughBlocks(step) {
  const list = matches?.blocks ?? byAddress(rectanglesAt(view.moment));
  if (!list.length) return;
  const current = view.subject?.[0] === "block" ? rects.block[view.subject[1]] : -1;
  const at = list.findIndex((i) => rects.block[i] === current);
  const i = list.at(at < 0 ? Math.min(step, 0) : (at + step) % list.length);
  chooseSubject(["block", i]);
  showRectangles([i]);
}

function stepMoment(step) {
  const moment = clamp(view.moment + step, 0, data.ticks - 1);
  update({ moment, subject: null });
  const at = placeOf(moment);
  if (at < view.x[0] || at > view.x[1])
    show(
      view.x.map((x) => x + at - middleOf(view.x)),
      view.y,
    );
}

function showPeak() {
  update({ moment: peakTick, subject: null });
  showAll();
}

// Frames the steps on either side of a reset.
function showReset(n) {
  clearChoice();
  chooseSubject(["reset", n]);
  const around = [data.resets[n - 1] ?? 0, data.resets[n + 1] ?? data.ticks];
  show(scaled(around.map(placeOf), 1.1), wholeY());
}

function showRefusal(n) {
  clearChoice();
  chooseSubject(["refusal", n]);
  show([view.moment - 200, view.moment + 50].map(placeOf), wholeY());
}
