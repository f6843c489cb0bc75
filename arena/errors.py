"""What an arena raises and warns."""


class ArenaExhausted(MemoryError):
    """A request did not fit under the capacity. The arena is still usable.

    `holders` lists the labels that hold the most live bytes, as (label, bytes) pairs.
    """

    request: int = 0
    capacity: int = 0
    free_bytes: int = 0
    retained_bytes: int = 0
    largest_hole: int = 0
    holders: tuple[tuple[str, int], ...] = ()


class StaleBlockError(RuntimeError):
    """A block was used after a free or a reset had killed it."""


class ResetForbiddenError(RuntimeError):
    """`reset` was called inside `no_reset`, and killed nothing."""


class ArenaWarning(RuntimeWarning):
    """A call was unbalanced, and was ignored."""
