// Why the floor stands where it does, and why a request was refused.

const floorTicks = data.floors.map(([tick]) => tick);
const floorAt = (tick) => data.floors[lastAtMost(floorTicks, tick)]?.[1] ?? 0;

// A block as a part of a sentence.
function describeBlock(i) {
  const { label, line, module, role } = traitsOf(i);
  const size = formatBytes(rects.nbytes[i]);
  const what = label || role ? `${size} of ${label || role}` : `a block of ${size}`;
  return what + (module && module !== label ? ` in ${module}` : "") + (line && ` from ${line}`);
}

// Why a reset leaves the block of a rectangle alive.
function whySurvives(i) {
  const { pinner } = traitsOf(i);
  if (rects.pins[i]) return pinner ? `pinned by ${pinner}` : "pinned";
  if (rects.adopted[i]) return "adopted, so it lives until its owner drops it";
  return "exempt from resets";
}

// The floor at a tick, the rectangle that holds it up if one still does, and a sentence about them.
function explainFloor(tick) {
  const floor = floorAt(tick);
  const reset = data.resets[lastAtMost(data.resets, tick)];
  if (!floor) return { floor, text: "No block survives, so the offset goes back to 0." };
  const under = rectanglesAt(tick).filter((i) => rects.offset[i] < floor);
  const survived = (i) => !isRetained(i) && lifeOf(i)[0] <= (reset ?? 0);
  const holder = under.find((i) => endOf(i) >= floor && survived(i));
  const retained = bytesOf(under.filter(isRetained));
  let text = `The floor is at ${formatBytes(floor)}`;
  if (holder === undefined) {
    text += ". The block that held it up is gone, and the next reset lowers it.";
  } else {
    text += `, held up by ${describeBlock(holder)}`;
    // An unpinned block may have been pinned at the reset. Before the recording, nothing is known.
    const then = rectanglesAt(reset ?? 0).find((i) => firstPart[i] === firstPart[holder]);
    if (rects.pins[holder]) text += `, which is ${whySurvives(holder)}`;
    else if (rects.pins[then]) text += `, which was ${whySurvives(then)}`;
    else if (reset !== undefined) text += `, which is ${whySurvives(then)}`;
    text += ".";
  }
  if (retained) text += ` ${formatBytes(retained)} of dead blocks is retained under it.`;
  return { floor, holder, text };
}

// The reset that most needs explaining: the last of those that retain the most.
function costliestReset() {
  const costs = data.resets.map((tick) => (floorAt(tick) ? 1 + retainedCurve[tick] : 0));
  return costs.length - 1 - indexOfMost(costs.reverse());
}

// The neighbouring rectangles with the fewest bytes that would leave a hole of `nbytes` by going.
function obstaclesTo(nbytes, tick, limit) {
  const there = byAddress(rectanglesAt(tick));
  const holeWithout = (from, to) =>
    (to < there.length ? rects.offset[there[to]] : limit) - (from ? endOf(there[from - 1]) : 0);
  let best = { from: 0, to: 0, cost: Infinity };
  for (let from = 0, to = 0, cost = 0; from < there.length; cost -= rects.nbytes[there[from++]]) {
    while (to < there.length && (to <= from || holeWithout(from, to) < nbytes)) {
      cost += rects.nbytes[there[to++]];
    }
    if (holeWithout(from, to) >= nbytes && cost < best.cost) best = { from, to, cost };
  }
  return there.slice(best.from, best.to);
}

// The cause of a refusal as sentences, and the rectangles that split the free bytes, if any do.
function explainRefusal({ tick, nbytes, free_bytes: free, largest_hole: hole }) {
  const size = comparingFormat(nbytes, free, hole);
  const [live, retained] = [liveCurve[tick], retainedCurve[tick]];
  const mapped = live + retained + free;
  let obstacles = [];
  let cause;
  if (nbytes > data.capacity) {
    const size = comparingFormat(nbytes, data.capacity);
    cause = `is more than the whole capacity, ${size(data.capacity)}.`;
    return { obstacles, text: `A request for ${size(nbytes)} ${cause}` };
  } else if (nbytes <= hole) {
    cause = `did not fit the largest hole, ${size(hole)}, once it was rounded up and aligned.`;
  } else if (nbytes <= free) {
    cause = `found ${size(free)} free, but in pieces: the largest hole is ${size(hole)}.`;
    obstacles = obstaclesTo(nbytes, tick, mapped);
    if (obstacles.length) cause += ` ${describeObstacles(obstacles)}`;
  } else {
    cause = `found ${free ? `only ${size(free)}` : "nothing"} free, because ${formatBytes(live)} is live`;
    cause += retained ? ` and ${formatBytes(retained)} is retained until the next reset.` : ".";
  }
  if (mapped + nbytes <= data.capacity) cause += " The system would not let the arena grow.";
  return { obstacles, text: `A request for ${size(nbytes)} ${cause}` };
}

function describeObstacles(obstacles) {
  const largest = obstacles[indexOfMost(obstacles.map((i) => rects.nbytes[i]))];
  let what = describeBlock(largest);
  if (isRetained(largest)) what += ", retained by a reset";
  else if (rects.pins[largest]) what += `, ${whySurvives(largest)}`;
  if (obstacles.length > 1) {
    const total = formatBytes(bytesOf(obstacles));
    what = `${counted(obstacles.length, "block")} of ${total} in all, the largest being ${what}`;
  }
  return `It would fit without ${what}.`;
}
