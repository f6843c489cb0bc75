// What grows from step to step.
//
// The run is cut into stretches, and a group's level in a stretch is the least that it holds there.
// What a step allocates and frees again does not reach that level. A group grows if its level never
// falls and rises in every part of the run, which a warm-up does not do.

const STRETCHES = 12;
const PARTS = 4;

// The ticks at which levels are read: the resets, if there are enough to be the steps. Otherwise it
// is every tick up to the last allocation, since later frees are the program's clearing up.
const stepsAreResets = data.resets.length >= PARTS;
const growthTicks = (() => {
  if (stepsAreResets) return data.resets;
  const last = firstPart.reduce((most, i) => Math.max(most, isRetained(i) ? 0 : rects.start[i]), 0);
  return last < 2 * STRETCHES ? [] : Array.from({ length: last + 1 }, (_, tick) => tick);
})();
const stretchCount = Math.min(STRETCHES, growthTicks.length);

// Linked lists of the rectangles that have each tick in a column.
function rectanglesByTick(column) {
  const [first, next] = [new Int32Array(data.ticks + 1).fill(-1), new Int32Array(count)];
  for (let i = 0; i < count; i++) {
    next[i] = first[column[i]];
    first[column[i]] = i;
  }
  return { first, next };
}

// levels[stretch][group], where `groupOf` maps traits to a group, or to -1 for none.
function levelsOf(groupOf, groups, weightOf) {
  const now = new Float64Array(groups);
  const levels = [];
  const changes = [
    [rectanglesByTick(rects.start), 1],
    [rectanglesByTick(rects.stop), -1],
  ];
  const fallen = [];
  let tick = 0;
  growthTicks.forEach((until, n) => {
    for (; tick <= until; tick++) {
      for (const [{ first, next }, sign] of changes) {
        for (let i = first[tick]; i >= 0; i = next[i]) {
          const group = groupOf[rects.traits[i]];
          if (group < 0) continue;
          now[group] += sign * weightOf(i);
          if (sign < 0) fallen.push(group);
        }
      }
    }
    const stretch = Math.floor((n * stretchCount) / growthTicks.length);
    const least = (levels[stretch] ??= now.slice());
    for (const group of fallen) least[group] = Math.min(least[group], now[group]);
    fallen.length = 0;
  });
  return levels;
}

function inParts(values, parts) {
  const partOf = (n) => Math.floor((n * parts) / values.length);
  return Array.from({ length: parts }, (_, part) => values.filter((_, n) => partOf(n) === part));
}

const changesOf = (levels) => levels.slice(1).map((level, n) => level - levels[n]);

// "grows", "late" for a rise that began too late to tell from a warm-up, or null.
function trendOf(bytes, blocks) {
  const changes = changesOf(bytes);
  if (bytes.length >= 2 * PARTS && changes.every((change) => change >= 0)) {
    if (inParts(changes, PARTS).every((part) => part.some(Boolean))) return "grows";
    if (!changes.slice(-PARTS - 1).every(Boolean)) return null;
    return stepsAreResets ? "grows" : "late";
  }
  // There are few steps, so longer stretches are needed. Sizes that vary could rise three times by
  // chance, so the number of blocks must rise too.
  const climbs = (levels) =>
    changesOf(inParts(levels, PARTS).map((part) => Math.min(...part))).every((it) => it > 0);
  return climbs(bytes) && climbs(blocks) ? "grows" : null;
}

// The groups that rise, among some traits that `titleOf` sorts into groups.
function risingGroups(members, titleOf) {
  const numbers = new Map();
  const groups = [];
  const groupOf = new Int32Array(allTraits.length).fill(-1);
  for (const n of members) {
    const title = titleOf(allTraits[n]);
    if (!title) continue;
    if (!numbers.has(title)) numbers.set(title, groups.push({ title, members: [] }) - 1);
    groupOf[n] = numbers.get(title);
    groups[groupOf[n]].members.push(n);
  }
  if (!groups.length) return [];
  const bytes = levelsOf(groupOf, groups.length, (i) => rects.nbytes[i]);
  const blocks = levelsOf(groupOf, groups.length, () => 1);
  return groups.flatMap((group, n) => {
    // A function that leaks may return, and free it all, shortly before the end.
    const cleared = stretchCount === STRETCHES && bytes.at(-1)[n] < bytes.at(-2)[n];
    const kept = stretchCount - cleared;
    if (bytes[kept - 1][n] <= bytes[0][n]) return [];
    const [levels, counts] = [bytes, blocks].map((all) => all.slice(0, kept).map((it) => it[n]));
    const trend = trendOf(levels, counts);
    return trend ? [{ ...group, levels, trend }] : [];
  });
}

// The module and the pinner that most of a group's bytes have at a tick, where there are such.
function describeOwners(members, tick) {
  const own = new Set(members);
  const there = rectanglesAt(tick).filter((i) => own.has(rects.traits[i]));
  const [module, pinner] = ["module", "pinner"].map((by) => dominantIn(there, by));
  return [module && `in ${module}`, pinner && `pinned by ${pinner}`].filter(Boolean).join(", ");
}

// Adds each group's growth, and a tick at which to look at it. That is the end, unless the program
// has cleared up by then.
function measured(groups) {
  const end = stepsAreResets ? growthTicks.at(-1) : data.ticks - 1;
  const bytes = new Float64Array(allTraits.length);
  for (const i of rectanglesAt(end)) bytes[rects.traits[i]] += rects.nbytes[i];
  return groups.map((group) => {
    const [left, level] = [sumOf(group.members, (n) => bytes[n]), group.levels.at(-1)];
    const lastRead = Math.ceil((group.levels.length * growthTicks.length) / stretchCount) - 1;
    const tick = left >= level ? end : growthTicks[lastRead];
    const whose = remembering(() => describeOwners(group.members, tick));
    return { ...group, tick, whose, growth: Math.max(left, level) - group.levels[0] };
  });
}

// The groups that rise, fastest first; null if the recording is too short to tell. A leak may have a
// new label in each step, so what is left is tried again by line, and then all together.
const findGrowth = remembering(() => {
  if (!stretchCount) return null;
  let left = [...allTraits.keys()].filter((n) => allTraits[n].state !== RETAINED);
  let found = [];
  for (const titleOf of [(it) => it.name, (it) => it.line, () => "memory of many names"]) {
    found = found.concat(risingGroups(left, titleOf));
    const taken = new Set(found.flatMap((group) => group.members));
    left = left.filter((n) => !taken.has(n));
  }
  return measured(found).sort((a, b) => b.growth - a.growth);
});

// The outermost span that recurs most, as [name, times], if it recurs enough to mark the steps.
const recurringSpan = remembering(() => {
  const times = new Map();
  for (const [name, , , depth] of data.tracks.flatMap(([, spans]) => spans)) {
    if (!depth) times.set(name, (times.get(name) ?? 0) + 1);
  }
  return [...times].sort((a, b) => b[1] - a[1]).find(([, n]) => n >= PARTS);
});
