"""Runs a script or a module as `python` does."""

import builtins
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader, SourcelessFileLoader

# This is what the interpreter calls. The public functions of runpy take the module away when its
# last line has run, though its threads and the summary still need its globals.
_run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]


def run(program: str, is_module: bool) -> None:
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    if is_module:
        _run_as_main(program)
        return
    path = os.path.abspath(program)
    if not sys.flags.safe_path:
        del sys.path[0]
    if pkgutil.get_importer(path) is not None:  # a folder or a zip, with a __main__.py
        sys.path.insert(0, path)
        _run_as_main("__main__", alter_argv=False)
        return
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader: SourceFileLoader | SourcelessFileLoader
    if path.endswith(".pyc"):
        loader = SourcelessFileLoader("__main__", path)
        code = loader.get_code("__main__")
        assert code is not None
    else:
        loader = SourceFileLoader("__main__", path)
        code = loader.source_to_code(loader.get_data(path), path)
    vars(module).update(__file__=path, __loader__=loader, __cached__=None)
    exec(code, vars(module))
