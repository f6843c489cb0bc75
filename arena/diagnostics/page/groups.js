// The ways to group blocks, and the bytes of each group at a tick.

const orElse = (text, missing) => [[text || missing]];
const NO_STACK = [["(no stack)"]];

// `paths` gives the groups that a block counts in, each as the way down a tree to it. `known` says
// whether a block has anything to be grouped by, and `joint` goes between the steps of a path.
const GROUPINGS = {
  module: {
    known: (it) => it.module,
    paths: (it) => [it.module ? it.module.split(".") : ["(no module)"]],
    joint: ".",
  },
  line: { known: (it) => it.line, paths: (it) => orElse(it.line, "(no line)") },
  label: { known: (it) => it.label, paths: (it) => orElse(it.label, "(no label)") },
  role: { known: (it) => it.role, paths: (it) => orElse(it.role, "(no role)") },
  pinner: {
    known: (it) => it.pinner,
    paths: (it) => orElse(it.pinner, it.state === LIVE ? "(not pinned)" : "(unnamed pin)"),
  },
  state: { known: () => true, paths: (it) => [[data.states[it.state]]] },
  stack: {
    known: (it) => it.call,
    paths: (it) =>
      it.call
        ? [
            stackOf(it.call)
              .map((frame) => frame.text)
              .reverse(),
          ]
        : NO_STACK,
  },
  frame: {
    known: (it) => it.call,
    paths: (it) => (it.call ? [...new Set(stackOf(it.call))].map((it) => [it.text]) : NO_STACK),
    overlaps: true,
  },
};
const groupingNames = Object.keys(GROUPINGS).filter((by) => allTraits.some(GROUPINGS[by].known));

const RETAINED_GROUP = "(retained)";
const pathsOf = (traits, by) =>
  traits.state === RETAINED ? [[RETAINED_GROUP]] : GROUPINGS[by].paths(traits);

// The indices of the traits that count in the group at `path`.
function membersOf(by, path) {
  const leadsThere = (own) => path.every((step, depth) => own[depth] === step);
  return [...allTraits.keys()].filter((n) => pathsOf(allTraits[n], by).some(leadsThere));
}

function newGroup(path) {
  return { path, nbytes: 0, blocks: 0, colours: colourNames.map(() => 0), children: new Map() };
}

// The tree of the groups that some rectangles fall in.
function tally(list, by) {
  const totals = new Map();
  for (const i of list) {
    const total = totals.get(rects.traits[i]) ?? { nbytes: 0, blocks: 0 };
    total.nbytes += rects.nbytes[i];
    total.blocks++;
    totals.set(rects.traits[i], total);
  }
  const root = newGroup([]);
  for (const [n, { nbytes, blocks }] of totals) {
    const add = (group) => {
      group.nbytes += nbytes;
      group.blocks += blocks;
      group.colours[allTraits[n].colour] += nbytes;
    };
    add(root);
    for (const path of pathsOf(allTraits[n], by)) {
      let group = root;
      for (const step of path) {
        if (!group.children.has(step)) group.children.set(step, newGroup([...group.path, step]));
        group = group.children.get(step);
        add(group);
      }
    }
  }
  return root;
}

const groupsAt = remembering((tick, by) => tally(rectanglesAt(tick), by));
const liveGroupsAt = remembering((tick, by) =>
  tally(
    rectanglesAt(tick).filter((i) => !isRetained(i)),
    by,
  ),
);

const ownFrames = new Set(frames.filter((it) => !it.library).map((it) => it.text));

// A group's children, largest first. One that only leads to another with the same blocks gives way
// to it, so that a row reads "encoder.layer" and not "encoder" and then "layer". A frame of the
// user's own always keeps its row.
function childrenOf(group) {
  const deepest = (child) => {
    const [only] = child.children.values();
    const givesWay = only?.blocks === child.blocks && !ownFrames.has(child.path.at(-1));
    return givesWay ? deepest(only) : child;
  };
  group.sorted ??= [...group.children.values()].map(deepest).sort((a, b) => b.nbytes - a.nbytes);
  return group.sorted;
}

// A module goes by its whole path, and any other group by its last step.
function titleOf(path, by) {
  const { joint } = GROUPINGS[by];
  return joint ? path.join(joint) : path.at(-1);
}

const dominates = (group, root) => group.nbytes > (2 / 3) * root.nbytes;

// The top groups, largest first, with one that dominates taken apart: the root of a model says
// nothing about where in the model the bytes are.
function leadersOf(root) {
  const split = (group) => {
    const parts = childrenOf(group);
    const explained = sumOf(parts, (part) => part.nbytes) > group.nbytes / 2;
    return dominates(group, root) && explained ? parts.flatMap(split) : [group];
  };
  return childrenOf(root)
    .flatMap(split)
    .sort((a, b) => b.nbytes - a.nbytes);
}

// The title of the smallest group that dominates some rectangles; "" if none does.
function dominantIn(list, by) {
  const root = tally(
    list.filter((i) => GROUPINGS[by].known(traitsOf(i))),
    by,
  );
  const whole = { nbytes: bytesOf(list) };
  let title = "";
  for (let [it] = childrenOf(root); it && dominates(it, whole); [it] = childrenOf(it)) {
    title = titleOf(it.path, by);
  }
  return title;
}
