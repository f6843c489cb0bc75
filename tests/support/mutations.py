"""Damaged copies of a JSON document, for fuzzing our readers. A seed gives the same ones each time.

`mutations(document, seed, count)` draws some at random, and `replacements(document)` puts each
wrong type at each place in turn. Both yield (what was changed, the bytes of the text).
`assert_loads_or_refuses(read, inputs, error)` runs a reader on them, under a cap on memory.
"""

import json
import random
import resource
from contextlib import contextmanager
from pathlib import Path

# These are JSON text and not values, because `json.dumps` cannot write them all.
TYPES = ["null", "true", "-1", "1.5", '"text"', "[]", "{}", "[null]", '{"key":null}']
NUMBERS = ["0", "-0.0", "1e-400", "1e400", "NaN", "Infinity", "-Infinity", "9" * 400, "9" * 5000]
NUMBERS += ["-" + "9" * 400, *(str(2**bits + step) for bits in (31, 63, 64) for step in (-1, 0))]
STRINGS = ['""', '"1"', '"NaN"', '"Infinity"', r'"\u0000"', r'"\ud800"', r'"a\nb"', '"{0} %s"']
STRINGS += ['"é字"', f'"{"x" * 100_000}"']
DEPTHS = [20, 200, 450, 900, 100_000]  # around those at which Python's recursion gives out
_HOLE = "the place of a mutation"
_ABSENT = object()


def _places(item, path=()):
    """The path of keys and indices to each value, the whole document first."""
    yield path
    if isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            yield from _places(item[key], (*path, key))


def _at(item, path):
    return _at(item[path[0]], path[1:]) if path else item


def _with(item, path, value):
    if not path:
        return value
    changed = item.copy()
    changed[path[0]] = _with(item[path[0]], path[1:], value)
    if changed[path[0]] is _ABSENT:
        del changed[path[0]]
    return changed


def _replaced(document, path, text):
    whole = json.dumps(_with(document, path, _HOLE)).replace(json.dumps(_HOLE), text)
    return f"{text[:40]} ({len(text)} characters) at {list(path)}", whole.encode()


def _removed(document, path):
    return f"nothing at {list(path)}", json.dumps(_with(document, path, _ABSENT)).encode()


def replacements(document):
    """Each value in turn, as each of JSON's types and then left out."""
    for path in _places(document):
        for text in TYPES:
            yield _replaced(document, path, text)
        if path:
            yield _removed(document, path)


def _new_value(rng, old, other):
    """The text of what takes the place of `old`. `other` is a value from elsewhere."""
    kind = rng.choice(["type", "number", "string", "nested", "moved", "grown"])
    if kind == "nested":
        opening, closing = rng.choice([("[", "]"), ('{"key":', "}")])
        depth = rng.choice(DEPTHS)
        return opening * depth + json.dumps(old) + closing * depth
    if kind == "moved":
        return json.dumps(other)
    if kind == "grown" and isinstance(old, list):
        return json.dumps([*old, other, *old])
    if kind == "grown" and isinstance(old, dict) and old:
        key = rng.choice([*old, "unknown"])  # a key that it has then comes twice
        return f"{json.dumps(old)[:-1]}, {json.dumps(key)}: {json.dumps(other)}}}"
    return rng.choice({"number": NUMBERS, "string": STRINGS}.get(kind, TYPES))


def _damaged_bytes(rng, data):
    at, junk = rng.randrange(len(data)), rng.randbytes(rng.randint(1, 4))
    return rng.choice(
        [
            (f"cut at byte {at}", data[:at]),
            (f"zeros from byte {at}", data[:at].ljust(len(data), b"\0")),
            (f"{junk} over byte {at}", data[:at] + junk + data[at + len(junk) :]),
            (f"byte {at} left out", data[:at] + data[at + 1 :]),
            (f"again from byte {at}", data + data[at:]),
        ]
    )


def mutations(document, seed, count):
    """One change in each: to a value's type, size or depth, to the keys, or to the bytes."""
    rng, places = random.Random(seed), list(_places(document))
    for _ in range(count):
        path, other, draw = rng.choice(places), rng.choice(places), rng.random()
        if draw < 0.15:
            yield _damaged_bytes(rng, json.dumps(document).encode())
        elif draw < 0.25 and path:
            yield _removed(document, path)
        else:
            text = _new_value(rng, _at(document, path), _at(document, other))
            yield _replaced(document, path, text)


@contextmanager
def memory_cap(extra_bytes):
    """The process may map only so much more, so a reader that trusts a size gets MemoryError."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + extra_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def assert_loads_or_refuses(read, inputs, error, match="", extra_bytes=256 * 2**20):
    """`read(data)` must return, or raise `error` with `match` in its message. Returns how many
    inputs loaded and how many were refused, so that a test can ask for some of each."""
    loaded = refused = 0
    with memory_cap(extra_bytes):
        for change, data in inputs:
            try:
                read(data)
                loaded += 1
            except Exception as raised:
                if not isinstance(raised, error) or match not in str(raised):
                    raised.add_note(f"The input had {change}.")
                    raise
                refused += 1
    return loaded, refused
