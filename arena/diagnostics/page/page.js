// Puts the page together, and keeps it in step with the view.

function revealPicture() {
  byId("explorer").scrollIntoView({ block: "nearest" });
}

// On a small screen the details lie under the picture, and may be out of sight.
function revealDetails() {
  const { top } = byId("details").getBoundingClientRect();
  if (top > innerHeight - 160) byId("stage").scrollIntoView({ block: "start" });
}

function showText(id, text) {
  byId(id).textContent = text;
  byId(id).hidden = !text;
}

// Why there is little or nothing to see, if that is so.
function emptiness() {
  if (isPlan) return count ? "" : "This plan needs no buffers.";
  if (data.ticks > 1) return "";
  const what = count ? "No block was allocated or freed" : "Nothing was allocated";
  return (
    `${what} in this arena during the recording. The work probably used other memory: NumPy, ` +
    "CuPy and PyTorch allocate here only inside `with a.use()`, and a graph has an arena of its " +
    "own, `g.arena`. A compiled step reuses one block, so draw `step.plan` for that."
  );
}

function renderHeader() {
  document.title = byId("title").textContent = data.title;
  const facts = {
    "peak live": formatBytes(liveCurve[peakTick]),
    [`peak ${data.states[PINNED]}`]: formatBytes(pinnedCurve[indexOfMost(pinnedCurve)]),
    "highest address": formatBytes(highestAddress),
    blocks: formatCount(new Set(rects.block).size),
    ...data.facts,
  };
  for (const fact of Object.entries(facts)) {
    byId("facts").append(element("div", "", ...definitions([fact])));
  }
  for (const [title, quotedName] of data.links) {
    const link = element("a", "", title);
    link.href = `./${quotedName}`;
    byId("links").append(link);
  }
  byId("links").hidden = !data.links.length;
  showText("warning", data.warning);
  showText("coverage", data.coverage.join(" "));
  showText("report", data.closing_report);
  byId("closing").hidden = !data.closing_report;
  const pieces = emptiness().split("`");
  byId("empty").append(...pieces.map((text, n) => (n % 2 ? element("code", "", text) : text)));
  byId("empty").hidden = !pieces[0];
  byId("content").hidden = !count && !data.refusals.length;
}

function renderLegend() {
  const item = (swatch, name) => element("li", "", swatch, name);
  const roles = groupingNames.includes("role") ? ["temporaries", "saved activations"] : [];
  for (const { colour } of layers) {
    byId("legend").append(item(coloured("swatch", colour), roles[colour] ?? colourNames[colour]));
  }
  const marks = {
    floor: data.floors.some(([, floor]) => floor),
    reset: data.resets.length,
    refused: data.refusals.length,
  };
  for (const mark of Object.keys(marks).filter((mark) => marks[mark])) {
    byId("legend").append(item(element("span", `swatch ${mark}`), mark));
  }
}

function connectControls() {
  for (const by of groupingNames) {
    const attributes = { type: "radio", name: "by", value: by, autocomplete: "off" };
    const radio = Object.assign(element("input"), attributes);
    radio.onchange = () => update({ by });
    byId("untraced").before(element("label", "", radio, element("span", "", by)));
  }
  byId("untraced").hidden = isPlan || groupingNames.includes("line");
  byId("search").oninput = (event) => search(event.target.value);
  // Enter frames the matches, and then goes through them.
  let framed = null;
  byId("search").onkeydown = (event) => {
    if (event.key !== "Enter" || !matches) return;
    if (framed === matches) stepThroughBlocks(event.shiftKey ? -1 : 1);
    else showMatches();
    framed = matches;
    revealPicture();
  };
  byId("axis").hidden = isPlan;
  byId("axis").onchange = (event) => {
    update({ byTime: event.target.value === "time" });
    showAll();
  };
  const actions = {
    clear: clearChoice,
    previous: () => stepThroughBlocks(-1),
    next: () => stepThroughBlocks(1),
    "zoom-in": () => zoom(0.5),
    "zoom-out": () => zoom(2),
    fit: showAll,
    "to-peak": showPeak,
  };
  for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
  new ResizeObserver(redraw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
}

// What is picked out, with each figure saying whether it is of one moment or of the whole run.
function describeMatches() {
  if (!matches) return "";
  if (!matches.blocks.length) return "No block matches.";
  const { curve, flags, blocks } = matches;
  const now = rectanglesAt(view.moment).filter((i) => flags[i]).length;
  let text = now ? `${formatBytes(curve[view.moment])} in ${counted(now, "block")}` : "Nothing";
  text += ` at ${describeTick(view.moment)}.`;
  text += ` Over the whole run: ${counted(blocks.length, "block")}`;
  text += `, and at most ${formatBytes(curve[matches.peakTick])} at once.`;
  return view.group ? `${view.group.title}: ${text}` : text;
}

function renderPage() {
  const focused = document.activeElement?.dataset.key;
  for (const radio of document.getElementsByName("by")) radio.checked = radio.value === view.by;
  if (byId("search").value !== view.query) byId("search").value = view.query;
  byId("axis").value = view.byTime ? "time" : "order";
  byId("matches").textContent = describeMatches();
  byId("clear").hidden = !matches;
  byId("answers").replaceChildren(...answerElements());
  byId("details").replaceChildren(...detailsElements());
  const when = describeMoment(view.moment);
  byId("moment").textContent = `Holders at ${view.moment === peakTick ? "the peak, " : ""}${when}`;
  byId("to-peak").hidden = view.moment === peakTick;
  byId("overlap").hidden = !GROUPINGS[view.by].overlaps;
  byId("holders").replaceChildren(holdersTable());
  if (!focused) return;
  const again = [...document.querySelectorAll("[data-key]")].find(
    (it) => it.dataset.key === focused,
  );
  (again ?? canvas).focus({ preventScroll: true });
}

renderHeader();
renderLegend();
connectControls();
restoreView();
draw();
