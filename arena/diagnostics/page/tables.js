// Elements, and the tables of groups. Text from the recording enters the document only as text
// nodes, never as markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// `key` finds the button again once the page is rendered anew, to give it back the focus.
function button(key, className, action, ...children) {
  const made = element("button", className, ...children);
  made.dataset.key = key;
  made.onclick = action;
  return made;
}

function named(made, name) {
  made.title = name;
  made.setAttribute("aria-label", name);
  return made;
}

// Text that may wrap after the separators in a name, and whose direction of writing stays its own.
function wrappable(text) {
  const made = element("bdi");
  for (const piece of text.split(/(?<=[./])(?![\d\s]|py\b)/)) made.append(piece, element("wbr"));
  return made;
}

function coloured(className, colour) {
  const made = element("span", className);
  made.style.background = `var(${colourVariable(colour)})`;
  return made;
}

const definitions = (pairs) =>
  pairs
    .filter(([, text]) => text)
    .flatMap(([term, text]) => [element("dt", "", term), element("dd", "", wrappable(text))]);

// A group's share of `total`, in the colours of its blocks.
function barOf({ colours }, total) {
  const parts = layers.map(({ colour }) => {
    const part = coloured("", colour);
    part.style.width = `${(100 * colours[colour]) / total}%`;
    return part;
  });
  return element("div", "bar", ...parts);
}

// The first column holds the names, and the others numbers.
function table(headings, rows) {
  const cells = headings.map((text) => element("th", "", text));
  const head = element("thead", "", element("tr", "", ...cells));
  return element("table", "", head, element("tbody", "", ...rows));
}

// A row that picks its blocks out in the picture. `place` names the table that it is in.
function choosingRow(place, { key, title, members, tick }, { before, after }, cells) {
  const chooser = button(`${place} ${key}`, "name", null, wrappable(title));
  chooser.setAttribute("aria-pressed", view.group?.key === key && view.moment === tick);
  const first = element("div", "named", before, element("div", "", chooser, after));
  const row = element("tr", "", ...[first, ...cells].map((cell) => element("td", "", cell)));
  row.onclick = (event) => {
    if (before?.contains(event.target)) return;
    chooseGroup(key, title, members(), tick);
    revealPicture();
  };
  return row;
}

const keyOf = (group, by) => JSON.stringify([by, group.path]);

function groupRow(place, group, root, tick, by, before, ...more) {
  const members = () => membersOf(by, group.path);
  const choice = { key: keyOf(group, by), title: titleOf(group.path, by), members, tick };
  const cells = [formatBytes(group.nbytes), formatShare(group.nbytes / root.nbytes), ...more];
  return choosingRow(place, choice, { before, after: barOf(group, root.nbytes) }, cells);
}

// The few largest groups of the tree that `groupsOf` gives, for an answer.
function leadersTable(place, groupsOf, tick, most, by = view.by) {
  const root = groupsOf(tick, by);
  const leaders = leadersOf(root);
  const rows = leaders.slice(0, most).map((group) => groupRow(place, group, root, tick, by));
  const showRest = () => {
    update({ by, moment: tick, subject: null });
    byId("holders").parentElement.scrollIntoView({ block: "nearest" });
  };
  const rest = leaders.slice(most);
  if (rest.length) rows.push(restRow(`${place} ${by}`, rest, by, showRest));
  return rows.length > 0 && table([by, "bytes", "share"], rows);
}

// All the groups at the chosen moment, as a tree whose largest branches start open.
function holdersTable() {
  const root = groupsAt(view.moment, view.by);
  const isTree = childrenOf(root).some((group) => group.children.size);
  const rowsUnder = (parent, depth) => {
    const [children, rest] = [childrenOf(parent), childrenOf(parent).slice(view.rows)];
    const rows = children.slice(0, view.rows).flatMap((group) => {
      const key = keyOf(group, view.by);
      const open = view.opened[key] ?? dominates(group, root);
      const before = isTree ? twisty(group, key, open, depth) : undefined;
      const blocks = formatCount(group.blocks);
      const row = groupRow("holders", group, root, view.moment, view.by, before, blocks);
      return [row, ...(open ? rowsUnder(group, depth + 1) : [])];
    });
    const showMore = () => update({ rows: view.rows + 100 });
    return rest.length
      ? [...rows, restRow(keyOf(parent, view.by), rest, view.by, showMore, depth)]
      : rows;
  };
  return table([view.by, "bytes", "share", "blocks"], rowsUnder(root, 0));
}

function twisty(group, key, open, depth) {
  let made = element("span", "twisty");
  if (group.children.size) {
    const toggle = () => update({ opened: { ...view.opened, [key]: !open } });
    made = named(
      button(`open ${key}`, "twisty", toggle),
      `Parts of ${titleOf(group.path, view.by)}`,
    );
    made.setAttribute("aria-expanded", open);
  }
  return indented(made, depth);
}

function restRow(key, rest, by, action, depth = 0) {
  let text = `${formatCount(rest.length)} more`;
  if (!GROUPINGS[by].overlaps) text += `, with ${formatBytes(sumOf(rest, (it) => it.nbytes))}`;
  const cell = element("td", "", indented(button(`more ${key}`, "link", action, text), depth));
  cell.colSpan = 3;
  return element("tr", "", cell);
}

function indented(made, depth) {
  made.style.marginLeft = `${Math.min(depth, 6) * 12}px`;
  return made;
}
