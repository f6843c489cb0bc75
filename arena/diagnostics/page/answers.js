// The four questions at the top of the page. An answer has a sentence. One that has found something
// also has `more` to go under that, and a way to `show` it in the picture.

const ANSWER_ROWS = 4;
const strong = (text) => element("strong", "", text);

function showButton(key, action) {
  const reveal = () => {
    action();
    revealPicture();
  };
  return named(button(`show ${key}`, "", reveal, "Show"), `Show the ${key} in the picture`);
}

// Says which of several resets or refusals an answer is about, with buttons for the others.
function stepper(kind, total, showOne) {
  if (total < 2) return null;
  const step = (by, word, sign) => {
    const go = () => showOne((view[kind] + by + total) % total);
    return named(button(`${word} ${kind}`, "", go, sign), `${word} ${kind}`);
  };
  const steps = [step(-1, "Previous", "\u2039"), step(1, "Next", "\u203a")];
  const which = `${kind} ${formatCount(view[kind] + 1)} of ${formatCount(total)}`;
  return element("div", "stepper", ...steps, element("span", "", which));
}

// The peak by role, or else by state, on one line.
function peakMakeUp(root) {
  const by = groupingNames.includes("role") ? "role" : "state";
  const groups = childrenOf(liveGroupsAt(peakTick, by));
  if (by === view.by || groups.length < 2) return null;
  const items = groups.map((group) => {
    let [name] = group.path;
    if (name === data.states[LIVE]) name = isPlan ? "temporaries" : "unpinned";
    const text = `${name} ${formatShare(group.nbytes / root.nbytes)}`;
    return element("li", "", coloured("swatch", indexOfMost(group.colours)), text);
  });
  return element("ul", "legend", ...items);
}

function peakAnswer() {
  const root = liveGroupsAt(peakTick, view.by);
  if (!root.blocks) return { sentence: ["No block was ever live."] };
  const where = ` is live at ${describeMoment(peakTick)}, in ${counted(root.blocks, "block")}.`;
  // Where there is room, the peak is given by module and by line side by side.
  const second = ["line", "module"].find((by) => by !== view.by && groupingNames.includes(by));
  const tables = [view.by, second]
    .filter(Boolean)
    .map((by) => leadersTable("peak", liveGroupsAt, peakTick, ANSWER_ROWS, by));
  return {
    sentence: [strong(formatBytes(root.nbytes)), where],
    more: [peakMakeUp(root), element("div", "pair", ...tables)],
    show: showPeak,
  };
}

function floorAnswer() {
  const total = data.resets.length;
  if (!total) return { sentence: ["No reset was recorded."] };
  if (!data.resets.some(floorAt)) return { sentence: ["Nothing. No block survived a reset."] };
  const tick = data.resets[view.reset];
  return {
    sentence: [wrappable(describeSubject("reset", view.reset).text)],
    more: [leadersTable("floor", groupsAt, tick, ANSWER_ROWS - 2)],
    which: stepper("reset", total, showReset),
    show: () => showReset(view.reset),
  };
}

function sparkline(levels) {
  const most = Math.max(...levels);
  const bars = levels.map((level) => {
    const bar = element("span");
    bar.style.height = `${(100 * level) / most}%`;
    return bar;
  });
  return element("div", "sparkline", ...bars);
}

function growthRow({ title, tick, levels, growth, members, whose }, n) {
  const after = element("div", "hint", wrappable(whose()));
  const choice = { key: `growth ${n}`, title, members: () => members, tick };
  return choosingRow("growth", choice, { after }, [
    element("div", "", `+${formatBytes(growth)}`, sparkline(levels)),
  ]);
}

function describeRate(growth) {
  if (stepsAreResets) return `, or ${formatBytes(growth / (data.resets.length - 1))} a step`;
  if (!recurringSpan()) return "";
  const [name, times] = recurringSpan();
  return `, or about ${formatBytes(growth / times)} for each \u201c${name}\u201d`;
}

function growthAnswer() {
  const rising = findGrowth();
  if (!rising) return { sentence: ["The recording is too short to tell."] };
  const over = stepsAreResets
    ? `over ${counted(data.resets.length - 1, "step")}`
    : "through the recording";
  if (!rising.length) return { sentence: [`Nothing keeps growing ${over}.`] };
  const growing = rising.filter(({ trend }) => trend === "grows");
  const shown = growing.length ? growing : rising;
  const total = sumOf(shown, ({ growth }) => growth);
  const who =
    shown.length > 1 ? `${counted(shown.length, "holder")} grow` : `${shown[0].title} grows`;
  const rest = growing.length
    ? ` ${over}${describeRate(total)}.`
    : ", but only late in the recording. Record more steps to tell a leak from a warm-up.";
  const members = shown.flatMap((group) => group.members);
  const showGrowth = () => {
    clearChoice();
    chooseGroup("growth", "All that grows", members, shown[0].tick);
  };
  return {
    sentence: [wrappable(`${who} by `), strong(formatBytes(total)), rest],
    more: [table(["holder", "growth"], shown.slice(0, ANSWER_ROWS).map(growthRow))],
    show: showGrowth,
    alarming: growing.length > 0,
  };
}

function refusalAnswer() {
  const total = data.refusals.length;
  if (!total) return { sentence: ["No request was refused."] };
  const tick = refusalTicks[view.refusal];
  return {
    sentence: [wrappable(describeSubject("refusal", view.refusal).text)],
    more: [leadersTable("refusal", groupsAt, tick, ANSWER_ROWS - 1)],
    which: stepper("refusal", total, showRefusal),
    show: () => showRefusal(view.refusal),
    alarming: true,
  };
}

// A plan has no resets, steps or refusals to ask about.
const QUESTIONS = [
  ["peak", "What fills the peak?", peakAnswer],
  ["refusal", "Why was it refused?", refusalAnswer],
  ["growth", "What grows?", growthAnswer],
  ["floor", "What holds the floor?", floorAnswer],
].slice(0, isPlan ? 1 : undefined);

function answerElements() {
  const [full, small] = [[], []];
  for (const [id, question, answer] of QUESTIONS) {
    const { sentence, which, more, show, alarming } = answer();
    const control = show && showButton(id, show);
    const heading = element("header", "", element("h2", "", question), control);
    const body = [which, element("p", "", ...sentence), ...(more ?? [])];
    const card = element("section", alarming ? "card alarming" : "card", heading, ...body);
    card.id = id;
    (more ? full : small).push(card);
  }
  return small.length ? [...full, element("div", "small", ...small)] : full;
}
