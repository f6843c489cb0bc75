// What there is to say about a thing in the picture, for the tip and for the details.

const ENDINGS = ["", "freed", "killed by a reset", "released by a reset", "still there at the end"];

function describeRectangle(i) {
  const it = traitsOf(i);
  const [start, stop] = lifeOf(i);
  const ending = ENDINGS[rects.ending[lastPart[firstPart[i]]]];
  const life = isPlan
    ? ["last use", describeMoment(stop - 1)]
    : ["for", `${formatTime(data.times[stop] - data.times[start])}, then ${ending}`];
  const facts = [
    ["size", `${formatBytes(rects.nbytes[i])} at offset ${formatCount(rects.offset[i])}`],
    ["state", data.states[it.state] + (rects.pins[i] ? ` (${counted(rects.pins[i], "pin")})` : "")],
    ["held by", it.pinner],
    ["role", it.role],
    ["module", it.module !== it.label && it.module],
    ["allocated at", it.line],
    ["from", start || isPlan ? describeMoment(start) : "before the recording"],
    life,
  ];
  return { title: it.label || "A block", facts, outlined: [i], block: i };
}

function describeFloor(title, tick) {
  const { holder, text } = explainFloor(tick);
  return {
    facts: [],
    outlined: [],
    ...(holder === undefined ? {} : describeRectangle(holder)),
    title,
    text,
  };
}

function describeRefusal(n) {
  const refusal = data.refusals[n];
  const { text, obstacles } = explainRefusal(refusal);
  const size = comparingFormat(refusal.nbytes, refusal.free_bytes, refusal.largest_hole);
  const facts = [
    ["request", size(refusal.nbytes)],
    ["free", size(refusal.free_bytes)],
    ["largest hole", size(refusal.largest_hole)],
    ...totalsAt(refusal.tick),
    ["capacity", formatBytes(data.capacity)],
  ];
  return { title: `Refused at ${describeMoment(refusal.tick)}`, text, facts, outlined: obstacles };
}

function totalsAt(tick) {
  return [
    ["live", formatBytes(liveCurve[tick])],
    [data.states[PINNED], formatBytes(pinnedCurve[tick])],
    ["retained", retainedCurve[tick] && formatBytes(retainedCurve[tick])],
  ];
}

function describeSpan(n) {
  const { name, start, stop, thread } = spans[n];
  const facts = isPlan
    ? [["launches", formatCount(stop - start)]]
    : [
        ["thread", thread],
        ["from", formatTime(start)],
        ["for", formatTime(stop - start)],
      ];
  return { title: name, facts, outlined: [] };
}

// The tick inside a span at which the most is live.
function peakOfSpan(n) {
  const tickOf = (at) => (isPlan ? at : Math.floor(orderOfTime(at)));
  const [first, last] = [spans[n].start, spans[n].stop - 1].map((at) => tickOf(Math.max(at, 0)));
  return first + indexOfMost(liveCurve.subarray(first, last + 1));
}

// The kinds of thing that can be pointed at, each known by a number. `moment` gives the tick to go
// to when one is chosen near `tick`.
const SUBJECTS = {
  block: {
    describe: describeRectangle,
    moment: (i, tick) => clamp(tick, rects.start[i], rects.stop[i] - 1),
  },
  reset: {
    describe: (n) =>
      describeFloor(
        `Reset ${formatCount(n + 1)}, at ${describeMoment(data.resets[n])}`,
        data.resets[n],
      ),
    moment: (n) => data.resets[n],
  },
  floor: {
    describe: (tick) => describeFloor(`The floor at ${describeMoment(tick)}`, tick),
    moment: (tick) => tick,
  },
  refusal: { describe: describeRefusal, moment: (n) => refusalTicks[n] },
  span: { describe: describeSpan, moment: peakOfSpan },
  moment: {
    describe: (tick) => ({
      title: `At ${describeMoment(tick)}`,
      facts: totalsAt(tick),
      outlined: [],
    }),
    moment: (tick) => tick,
  },
};
const describeSubject = remembering((kind, number) => SUBJECTS[kind].describe(number));

function descriptionElements({ title, text, facts }) {
  return [
    element("h3", "", wrappable(title)),
    text && element("p", "", wrappable(text)),
    element("dl", "", ...definitions(facts)),
  ].filter(Boolean);
}

// A frame of a stack. Choosing it picks out all the blocks that were allocated under it.
function frameElement({ text, site, library }, depth) {
  const path = [text];
  const choose = () => {
    chooseGroup(keyOf({ path }, "frame"), text, membersOf("frame", path), view.moment);
    revealPicture();
  };
  const chooser = button(`frame ${depth}`, "name", choose, wrappable(text));
  chooser.title = site;
  return element("li", library ? "library" : "", chooser);
}

// Libraries' frames would bury the user's own, so at first only the innermost of them shows.
function stackElements(i) {
  const stack = stackOf(traitsOf(i).call);
  if (!stack.length) return [];
  const brief = stack.filter((frame, depth) => !depth || !frame.library);
  const items = (view.wholeStacks ? stack : brief).map(frameElement);
  const made = [element("h4", "", "Stack, innermost first"), element("ol", "stack", ...items)];
  if (brief.length === stack.length) return made;
  const others = counted(stack.length - brief.length, "library frame");
  const toggle = () => update({ wholeStacks: !view.wholeStacks });
  return [
    ...made,
    button("stack", "link", toggle, `${view.wholeStacks ? "Hide" : "Show"} ${others}`),
  ];
}

function detailsElements() {
  const description = describeSubject(...(view.subject ?? ["moment", view.moment]));
  const stack = description.block === undefined ? [] : stackElements(description.block);
  const hint = view.subject ? [] : [element("p", "hint", "Choose a block to see its details.")];
  return [...descriptionElements(description), ...stack, ...hint];
}

// ---- The tip ----

function placeBox(box, [left, top, width, height]) {
  box.hidden = false;
  box.style.cssText = `left: ${left}px; top: ${top}px; width: ${width}px; height: ${height}px`;
}

function hideTip() {
  byId("tip").hidden = byId("outline").hidden = true;
}

function showTip(subject, x, y) {
  const [tip, description] = [byId("tip"), describeSubject(...subject)];
  const [outlined] = description.outlined;
  if (outlined === undefined) byId("outline").hidden = true;
  else placeBox(byId("outline"), boxOf(outlined));
  tip.replaceChildren(...descriptionElements(description));
  tip.hidden = false;
  const fits = x + 16 + tip.offsetWidth < canvas.clientWidth;
  tip.style.left = `${fits ? x + 16 : Math.max(x - 16 - tip.offsetWidth, 0)}px`;
  tip.style.top = `${clamp(y + 16, 0, canvas.clientHeight - tip.offsetHeight)}px`;
}
