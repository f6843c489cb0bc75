"""Ways to tell a replayed pass from a walked one, and to compare them."""


def walking(g):
    """The same graph, which never records."""
    g._cache.due = lambda key: None
    return g


def replayed(g):
    return g._pending[0] is not None


def pins(g):
    """Who pins how much of whose, by the arena's account and by the graph's."""
    held = [(h.label, h.pinners, h.nbytes, h.pins, h.deferred) for h in g.arena.report().holders]
    return sorted(row for row in held if row[3]), g.report().to_dict()
