"""Ways to find things on the memory page, in a `Tab`."""

LIVE, PINNED, DEFERRED, RETAINED = range(4)


def point(page, x, y):
    """The window's point for two expressions that give a place on the canvas."""
    page.point_of("#picture")
    corner = "canvas.getBoundingClientRect()"
    return page.js(f"[{corner}.left + ({x}), {corner}.top + ({y})]")


def box_of(page, label, state=LIVE):
    """The visible part of the first such rectangle, as x, y, width and height on the canvas."""
    return page.js(
        """boxOf(rectanglesWhere((i) =>
             traitsOf(i).label === arguments[0] && traitsOf(i).state === arguments[1])[0])""",
        label,
        state,
    )


def _inside(page, label, state):
    """A place in a rectangle that is clear of its caption and of the lines at its edges."""
    x, y, width, height = box_of(page, label, state)
    return x + 0.7 * width, y + 0.8 * height


def block_point(page, label, state=LIVE):
    return point(page, *_inside(page, label, state))


def colour_of(page, label, state=LIVE):
    x, y = map(int, _inside(page, label, state))
    return page.js(f"[...pen.getImageData({x}, {y}, 1, 1).data].slice(0, 3)")


def mark_point(page, tick):
    """A point on the line of a reset or a refusal, low in the picture."""
    return point(page, f"xOfTick({tick})", "plot.top + 0.9 * plot.height")


def extent(page):
    """The shares of all times and of all addresses that are in view."""
    return page.js("[view.x, view.y].map(([a, b], n) => (b - a) / [wholeX, wholeY][n]()[1])")


def rows(page, table):
    return page.texts(f"#{table} tbody tr")


def group_by(page, by):
    page.click(f"#groupings input[value={by}]")


def search(page, query):
    """Pastes a query in place of the last, and gives what the page says of it."""
    page.js("byId('search').select(), byId('search').focus()")
    page.js("document.execCommand('insertText', false, arguments[0])", query)
    page.settle()
    return page.text("#matches")
