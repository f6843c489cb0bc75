"""The site that a trace should name."""

import inspect


def here():
    caller = inspect.currentframe().f_back
    return f"{caller.f_code.co_filename}:{caller.f_lineno}"


def site(script, text):
    """The line of the script that has this text, as a summary names it."""
    (number,) = (n for n, line in enumerate(script.splitlines(), 1) if text in line)
    return f"folder/script.py:{number}"
