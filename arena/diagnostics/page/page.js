// The page around the picture, and what the pointer and the keys do.
// Text from the recording enters the document only as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const FIRST_ROWS = 10;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function coloured(made, state) {
  made.style.background = `var(--state${state})`;
  return made;
}

const swatch = (state) => coloured(element("span", "swatch"), state);
const definition = ([term, text]) => [element("dt", "", term), element("dd", "", text)];

function showHeader() {
  document.title = byId("title").textContent = data.title;
  const facts = {
    "peak live": formatBytes(peaks[0]),
    [`peak ${data.states[1]}`]: formatBytes(peaks[1]),
    "highest address": formatBytes(highestAddress),
    blocks: formatCount(new Set(rects.block).size),
    ...data.facts,
  };
  for (const fact of Object.entries(facts))
    byId("facts").append(element("div", "", ...definition(fact)));
  data.states.forEach((name, state) =>
    byId("legend").append(element("li", "", swatch(state), name)),
  );
  const marks = { floor: data.times, reset: data.times, refused: data.refusals.length };
  for (const mark of Object.keys(marks).filter((mark) => marks[mark])) {
    byId("legend").append(element("li", "", element("span", `swatch ${mark}`), mark));
  }
  byId("coverage").textContent = data.coverage.join(" ");
  for (const [title, name] of data.links) {
    const link = element("a", "", title);
    link.href = `./${name}`;
    byId("links").append(link);
  }
  byId("warning").textContent = data.warning;
  byId("warning").hidden = !data.warning;
  byId("report").textContent = data.closing_report;
  byId("closing").hidden = !data.closing_report;
  byId("axis").hidden = !data.times;
}

function showHolders(limit = FIRST_ROWS) {
  const tick = view.moment;
  const holders = holdersAt(tick);
  const shown = holders.slice(0, limit);
  const when = [describeTick(tick), ...spansAt(tick)].join(", in ");
  const title = tick === peakTick ? `Holders at the peak (${when})` : `Holders at ${when}`;
  byId("moment").textContent = `${title}: ${formatBytes(curves[0][tick])} live`;
  byId("to-peak").hidden = tick === peakTick;

  const share = ({ nbytes, example }) => {
    const bar = coloured(element("div", ""), rects.state[example]);
    bar.style.width = `${(100 * nbytes) / holders[0].nbytes}%`;
    return bar;
  };
  const columns = [
    ["bytes", "number", (holder) => formatBytes(holder.nbytes)],
    ["", "share", share],
    ["blocks", "number", (holder) => formatCount(holder.blocks)],
    ["label", "", ({ example }) => labelOf(rects.name[example]) || "-"],
    ["state", "", ({ example }) => data.states[rects.state[example]]],
    ["allocated at", "", ({ example }) => shortSiteOf(rects.name[example])],
    ["held by", "", ({ example }) => pinnerOf(example, shortSiteOf)],
  ].filter(([, , cell]) => shown.some(cell));
  byId("headings").replaceChildren(...columns.map(([text, kind]) => element("th", kind, text)));
  const rows = shown.map((holder) => {
    const row = element(
      "tr",
      "",
      ...columns.map(([, kind, cell]) => element("td", kind, cell(holder))),
    );
    const name = rects.name[holder.example];
    const text = labelOf(name) || siteOf(name);
    row.onclick = () => search(text && byId("search").value !== `"${text}"` ? `"${text}"` : "");
    return row;
  });
  byId("holders").replaceChildren(...rows);

  const rest = holders.slice(limit);
  const restBytes = formatBytes(rest.reduce((sum, holder) => sum + holder.nbytes, 0));
  byId("more").hidden = !rest.length;
  byId("more").textContent = `${restBytes} in ${counted(rest.length, "more holder")}`;
  byId("more").onclick = () => showHolders(limit + 200);
}

function detailsOf(i) {
  const [first, last] = lifeOf(i);
  const [start, stop] = [rects.start[first], rects.stop[last]];
  const pins = data.times && rects.pins[i] ? ` (${counted(rects.pins[i], "pin")})` : "";
  const details = [
    ["label", labelOf(rects.name[i])],
    ["size", `${formatBytes(rects.nbytes[i])} at offset ${formatCount(rects.offset[i])}`],
    ["state", data.states[rects.state[i]] + pins],
    ["allocated at", siteOf(rects.name[i])],
    ["held by", pinnerOf(i, siteOf)],
    ["from", [describeTick(start), ...spansAt(start)].join(", in ")],
  ];
  if (!data.times) return [...details, ["last use", describeTick(stop - 1)]];
  const lasted = formatTime(data.times[stop] - data.times[start]);
  return [...details, ["for", `${lasted}, then ${ENDINGS[rects.ending[last]]}`]];
}

function totalsAt(tick) {
  const totals = data.states.map((name, state) => [name, formatBytes(curves[state][tick])]);
  return [["at", describeTick(tick)], ["in", spansAt(tick).join(", ")], ...totals];
}

function place(box, [left, top, width, height]) {
  box.hidden = false;
  box.style.cssText = `left: ${left}px; top: ${top}px; width: ${width}px; height: ${height}px`;
}

function hideTip() {
  byId("tip").hidden = byId("outline").hidden = true;
}

function showTip(x, y) {
  hideTip();
  if (x < frame.left) return;
  const tip = byId("tip");
  const nearby = [
    [0, 0],
    [0, -1],
    [0, 1],
    [-1, 0],
    [1, 0],
    [0, -2],
    [0, 2],
  ];
  const i = nearby.map(([dx, dy]) => frame.ownerAt(x + dx, y + dy)).find((owner) => owner >= 0);
  const details = i === undefined ? totalsAt(tickAt(x)) : detailsOf(i);
  if (i !== undefined) place(byId("outline"), boxOf(i));
  tip.replaceChildren(...details.filter(([, text]) => text).flatMap(definition));
  tip.hidden = false;
  const fits = x + 16 + tip.offsetWidth < canvas.clientWidth;
  tip.style.left = `${fits ? x + 16 : Math.max(x - 16 - tip.offsetWidth, 0)}px`;
  tip.style.top = `${clamp(y + 16, 0, canvas.clientHeight - tip.offsetHeight)}px`;
}

// ---- Changing the view ----

let redrawing = false;

function redraw() {
  hideTip();
  if (redrawing) return;
  redrawing = true;
  requestAnimationFrame(() => {
    redrawing = false;
    draw();
  });
}

function within([low, high], [, end], least) {
  const size = clamp(high - low, Math.min(least, end), end);
  const start = clamp((low + high - size) / 2, 0, end - size);
  return [start, start + size];
}

function show(x, y) {
  view.x = within(x, wholeX(), view.byTime ? 200 : 4);
  view.y = within(y, wholeY(), 256);
  redraw();
}

const showAll = () => show(wholeX(), wholeY());
const scaled = (range, around, factor) => range.map((at) => around + (at - around) * factor);
const shifted = (range, share) => range.map((at) => at + (range[1] - range[0]) * share);

function search(query) {
  byId("search").value = query;
  const found = (view.found = query ? matching(query) : null);
  byId("matches").value = found
    ? `${counted(found.blocks, "block")}, ${formatBytes(found.nbytes)}`
    : "";
  redraw();
}

function choose(tick) {
  view.moment = tick;
  showHolders();
  redraw();
}

let drag = null;

canvas.onpointerdown = (event) => {
  if (event.button > 1) return;
  const pans = event.shiftKey || event.button === 1;
  drag = { x: event.offsetX, y: event.offsetY, pans, from: { ...view } };
  canvas.setPointerCapture(event.pointerId);
};

// A flat drag, or one that starts on the curve, keeps the addresses as they are.
function draggedBox({ offsetX: x, offsetY: y }) {
  const flat = Math.abs(y - drag.y) < 12 || drag.y > frame.top + frame.height;
  const [y0, y1] = flat ? [frame.top, frame.top + frame.height] : [y, drag.y].sort((a, b) => a - b);
  return [Math.min(x, drag.x), y0, Math.abs(x - drag.x), y1 - y0];
}

canvas.onpointermove = (event) => {
  if (!drag) return showTip(event.offsetX, event.offsetY);
  hideTip();
  if (!drag.pans) return place(byId("selection"), draggedBox(event));
  show(
    shifted(drag.from.x, (drag.x - event.offsetX) / frame.width),
    shifted(drag.from.y, (event.offsetY - drag.y) / frame.height),
  );
};

canvas.onpointerup = (event) => {
  if (drag && !drag.pans) {
    const [x, y, width, height] = draggedBox(event);
    if (width > 4) show([fromX(x), fromX(x + width)], [fromY(y + height), fromY(y)]);
    else if (x >= frame.left) choose(tickAt(x));
  }
  endDrag();
};

function endDrag() {
  drag = null;
  byId("selection").hidden = true;
}

canvas.onwheel = (event) => {
  event.preventDefault();
  const factor = Math.exp(clamp(event.deltaY * (event.deltaMode ? 30 : 1), -300, 300) / 400);
  if (event.altKey || event.offsetX < frame.left) {
    show(view.x, scaled(view.y, fromY(event.offsetY), factor));
  } else {
    show(shifted(scaled(view.x, fromX(event.offsetX), factor), event.deltaX / frame.width), view.y);
  }
};

canvas.onkeydown = (event) => {
  const zoom = (factor) => show(scaled(view.x, (view.x[0] + view.x[1]) / 2, factor), view.y);
  const action = {
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
    0: showAll,
    ArrowLeft: () => show(shifted(view.x, -0.2), view.y),
    ArrowRight: () => show(shifted(view.x, 0.2), view.y),
    ArrowUp: () => show(view.x, shifted(view.y, 0.2)),
    ArrowDown: () => show(view.x, shifted(view.y, -0.2)),
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  action();
};

canvas.onpointercancel = endDrag;
canvas.onpointerleave = hideTip;
canvas.ondblclick = () => {
  choose(peakTick);
  showAll();
};
byId("fit").onclick = showAll;
byId("to-peak").onclick = () => choose(peakTick);
byId("search").oninput = (event) => search(event.target.value);
byId("axis").onchange = (event) => {
  view.byTime = event.target.value === "time";
  showAll();
};
window.onresize = matchMedia("(prefers-color-scheme: dark)").onchange = redraw;

showHeader();
showHolders();
[view.x, view.y] = [wholeX(), wholeY()];
draw();
