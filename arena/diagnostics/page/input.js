// What the mouse, fingers and keys do to the picture.

// The index of the tick in a sorted list that is drawn nearest to x, if it is within reach.
function markNear(ticks, x, reach) {
  const before = lastAtMost(ticks, tickAt(x));
  const distance = (n) => (n in ticks ? Math.abs(xOfTick(ticks[n]) - x) : Infinity);
  const nearest = distance(before) <= distance(before + 1) ? before : before + 1;
  return distance(nearest) <= reach ? nearest : -1;
}

function blockNear(x, y, reach) {
  for (let away = 0; away <= reach; away++) {
    for (const [dx, dy] of [
      [0, -away],
      [0, away],
      [-away, 0],
      [away, 0],
    ]) {
      const i = plot.ownerAt(x + dx, y + dy);
      if (i >= 0) return i;
    }
  }
  return -1;
}

// What is at a point. Lines come before blocks, since they are thin and are drawn over them.
function subjectAt(x, y, reach) {
  const tick = tickAt(x);
  if (y < plot.top - MARK_HEIGHT) {
    const span = spans.findLastIndex((it) => {
      const [left, top, width, height] = spanBox(it);
      return width > 0 && x >= left && x <= left + width && y >= top && y <= top + height;
    });
    return span < 0 ? ["moment", tick] : ["span", span];
  }
  const marks = [
    ["refusal", refusalTicks, plot.refusalsLined],
    ["reset", data.resets, plot.resetsLined],
  ];
  const near = marks
    .filter(([, , lined]) => lined || y < plot.top)
    .map(([kind, ticks]) => [kind, markNear(ticks, x, y < plot.top ? 2 * reach : reach), ticks])
    .filter(([, n]) => n >= 0);
  // Of two marks the nearer wins, and a refusal does if they share a pixel.
  const away = ([, n, ticks]) => Math.abs(Math.round(xOfTick(ticks[n])) - x);
  if (near.length) return near.sort((a, b) => away(a) - away(b))[0].slice(0, 2);
  const floor = floorAt(tick);
  const floorShows = floor > 0 && floor >= view.y[0] && floor <= view.y[1];
  if (floorShows && Math.abs(y - floorLineY(floor)) <= reach) return ["floor", tick];
  const block = blockNear(x, y, reach);
  return block < 0 ? ["moment", tick] : ["block", block];
}

function pointOf(event) {
  const { left, top } = canvas.getBoundingClientRect();
  return { x: event.clientX - left, y: event.clientY - top };
}

const reachOf = (event) => (event.pointerType === "touch" ? 8 : 3);

// ---- Pointers ----

const pointers = new Map(); // those that are down, by id: where each began, and where it is now
let gesture = null; // the view when it began, whether it pans, and whether it has moved

function beginGesture(pans, moved) {
  for (const pointer of pointers.values()) pointer.from = pointer.now;
  gesture = { x: view.x, y: view.y, pans, moved };
}

function endPointer(event) {
  pointers.delete(event.pointerId);
  byId("selection").hidden = true;
  if (pointers.size) beginGesture(true, true);
  else gesture = null;
}

// A flat drag, or one that starts on the curve, keeps the addresses as they are.
function draggedBox({ from, now }) {
  const flat = Math.abs(now.y - from.y) < 12 || from.y > plot.top + plot.height;
  const [y0, y1] = flat
    ? [plot.top, plot.top + plot.height]
    : [now.y, from.y].sort((a, b) => a - b);
  return [Math.min(now.x, from.x), y0, Math.abs(now.x - from.x), y1 - y0];
}

// The range that keeps what was under the pointers under them. Two pointers also zoom an axis, if
// they began far enough apart along it. `share` gives a point's place on the axis, from 0 to 1.
function following(range, share, pixels) {
  const [from, now] = ["from", "now"].map((when) =>
    [...pointers.values()].map((it) => share(it[when])),
  );
  const [spreadFrom, spreadNow] = [from, now].map((it) => Math.abs(it[0] - it.at(-1)) * pixels);
  const size = (range[1] - range[0]) * (spreadFrom > 30 ? spreadFrom / Math.max(spreadNow, 10) : 1);
  const held = range[0] + middleOf([from[0], from.at(-1)]) * (range[1] - range[0]);
  const low = held - middleOf([now[0], now.at(-1)]) * size;
  return [low, low + size];
}

canvas.onpointerdown = (event) => {
  if (event.button > 1) return;
  pointers.set(event.pointerId, { now: pointOf(event) });
  const pans = event.pointerType === "touch" || event.shiftKey || event.button === 1;
  beginGesture(pans, pointers.size > 1);
  canvas.setPointerCapture(event.pointerId);
};

canvas.onpointermove = (event) => {
  const [pointer, { x, y }] = [pointers.get(event.pointerId), pointOf(event)];
  if (!pointer) {
    if (gesture || x < plot.left) return hideTip();
    return showTip(subjectAt(x, y, reachOf(event)), x, y);
  }
  pointer.now = { x, y };
  gesture.moved ||= Math.hypot(x - pointer.from.x, y - pointer.from.y) > reachOf(event) + 1;
  if (!gesture.moved) return;
  hideTip();
  if (!gesture.pans) return placeBox(byId("selection"), draggedBox(pointer));
  // One finger that moves up or down is scrolling the page.
  const sideways = event.pointerType === "touch" && pointers.size === 1;
  show(
    following(gesture.x, (at) => (at.x - plot.left) / plot.width, plot.width),
    sideways
      ? view.y
      : following(gesture.y, (at) => 1 - (at.y - plot.top) / plot.height, plot.height),
  );
};

canvas.onpointerup = (event) => {
  const pointer = pointers.get(event.pointerId);
  if (!pointer) return;
  if (!gesture.moved && pointer.now.x >= plot.left) {
    chooseSubject(subjectAt(pointer.now.x, pointer.now.y, reachOf(event)), tickAt(pointer.now.x));
    if (event.pointerType === "touch") revealDetails();
  } else if (gesture.moved && !gesture.pans) {
    const [x, y, width, height] = draggedBox(pointer);
    const times = width > 4 ? [fromX(x), fromX(x + width)] : view.x;
    show(times, [fromY(y + height), fromY(y)]);
  }
  endPointer(event);
};

canvas.onpointercancel = canvas.onlostpointercapture = endPointer;
canvas.onpointerleave = hideTip;
canvas.ondblclick = showPeak;
// The browser would take two fingers that move up or down for a scroll.
canvas.addEventListener(
  "touchmove",
  (event) => event.touches.length > 1 && event.preventDefault(),
  { passive: false },
);

// The plain wheel is left to scroll the page. A pinch on a touchpad arrives with Ctrl.
canvas.onwheel = (event) => {
  const { x, y } = pointOf(event);
  const [dx, dy] = [event.deltaX, event.deltaY].map((it) => it * (event.deltaMode ? 30 : 1));
  const factor = Math.exp(clamp(dy, -60, 60) / 150);
  if (event.altKey) show(view.x, scaled(view.y, factor, fromY(y)));
  else if (event.ctrlKey || event.metaKey) show(scaled(view.x, factor, fromX(x)), view.y);
  else if (Math.abs(dx) > Math.abs(dy)) show(shifted(view.x, dx / plot.width), view.y);
  else return hideTip();
  event.preventDefault();
};

// ---- Keys ----

const PICTURE_KEYS = {
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  "-": () => zoom(2),
  "]": () => zoomAddresses(0.5),
  "[": () => zoomAddresses(2),
  0: showAll,
  ArrowLeft: () => show(shifted(view.x, -0.2), view.y),
  ArrowRight: () => show(shifted(view.x, 0.2), view.y),
  ArrowUp: () => show(view.x, shifted(view.y, 0.2)),
  ArrowDown: () => show(view.x, shifted(view.y, -0.2)),
  ",": () => stepMoment(-1),
  ".": () => stepMoment(1),
  n: () => stepThroughBlocks(1),
  p: () => stepThroughBlocks(-1),
};
const PAGE_KEYS = { "/": () => byId("search").focus(), Escape: clearChoice };

document.onkeydown = (event) => {
  const typing = event.target === byId("search") && event.key !== "Escape";
  const action = PAGE_KEYS[event.key] ?? (event.target === canvas && PICTURE_KEYS[event.key]);
  if (!action || typing || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};
