"""The errors of the graph package."""


class GraphError(ValueError):
    """A graph was built or called wrongly. The message names the node or input, and the cause."""


class BadIndexError(GraphError, IndexError):
    """A kernel met an id or a target out of range."""

    def __init__(self, what: str, value: int, limit: int) -> None:
        super().__init__(f"{what} {value} is out of range: it must be at least 0 and below {limit}")
        self.what, self.value, self.limit = what, value, limit

    def __reduce__(self) -> tuple:
        return type(self), (self.what, self.value, self.limit), {"args": self.args}


def blame(error: BaseException, where: str) -> None:
    """Names the node in an error. Anyone else's error keeps its type and text, and gets a note."""
    if isinstance(error, GraphError) and error.args:
        error.args = (f"{where}: {error.args[0]}", *error.args[1:])
    elif isinstance(error, Exception):
        error.add_note(f"in {where}")
