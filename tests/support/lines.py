"""The site that a trace should name."""

import inspect


def here():
    caller = inspect.currentframe().f_back
    return f"{caller.f_code.co_filename}:{caller.f_lineno}"
