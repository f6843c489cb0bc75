"""The call stack behind a block, and reports that group by its frames."""

import copy
import json
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.lines import here

from arena import Arena
from arena.diagnostics import sites

KIB = 1 << 10
INSTALLED = sysconfig.get_path("purelib")


def defined(source, file):
    scope = {}
    exec(compile(source, str(file), "exec"), scope)
    return scope["make"]


def make(a, nbytes):
    return a.alloc(nbytes), here()


def from_train(a):
    return make(a, 3 * KIB)[1], here()


def from_evaluate(a):
    return make(a, KIB)[1], here()


def sizes(groups):
    return {name and name.rpartition("/")[2]: nbytes for name, nbytes, _ in groups.rows}


def frame(line, function):
    return f"{line.rpartition('/')[2]} in {function}"


def test_one_line_is_one_holder_and_its_callers_tell_its_blocks_apart():
    a = Arena(trace=True)
    (line, train), (_, evaluate) = from_train(a), from_evaluate(a)
    report = a.report()
    (holder,) = report.holders
    assert [it.site for it in holder.stack[:2]] == [line, train]
    assert holder.stack[-1].file == __file__  # pytest's frames only launched it
    assert report.by("site").rows == [(line, 4 * KIB, 2)]
    assert sizes(report.by_frame(0)) == {frame(line, "make"): 4 * KIB}
    callers = {frame(train, "from_train"): 3 * KIB, frame(evaluate, "from_evaluate"): KIB}
    assert sizes(report.by_frame(1)) == callers
    assert sizes(report.by_frame("from_evaluate")) == {
        None: 3 * KIB,
        frame(evaluate, "from_evaluate"): KIB,
    }
    assert sizes(report.by_frame(99)) == sizes(report.by_frame(-1)) == {None: 4 * KIB}
    assert json.loads(json.dumps(report.to_dict()))["holders"][0]["stack"][0]["function"] == "make"


def test_growth_can_be_grouped_too():
    a = Arena(trace=True)
    for _ in range(2):
        before = a.report()
        _, train = from_train(a)
    assert sizes(a.report(since=before).by_frame(1)) == {frame(train, "from_train"): 3 * KIB}


def test_any_installed_package_is_a_library_and_its_frames_are_kept():
    library = defined("def make(a): return a.alloc(64)", f"{INSTALLED}/somelib/core.py")
    a = Arena(trace=True)
    _, line = library(a), here()
    assert [it.site for it in a.report().holders] == [line]
    assert a.report().by_frame(-1).rows == [("somelib/core.py:1 in make", 64, 1)]
    assert a.report().by_frame("somelib").rows == a.report().by_frame(-1).rows


def test_an_installed_package_can_be_shown_as_the_users_own():
    file = f"{INSTALLED}/mine/core.py"
    sites.show(file)
    a = Arena(trace=True)
    defined("def make(a): return a.alloc(64)", file)(a)
    assert [it.site for it in a.report().holders] == [f"{file}:1"]


def test_the_users_line_is_found_behind_any_depth_of_library_and_the_stack_is_bounded():
    nested = np.ones(8)
    for _ in range(150):
        nested = [nested]

    def descend(depth):
        return descend(depth - 1) if depth else (copy.deepcopy(nested), here())

    a = Arena(trace=True)
    with a.use():
        _copy, line = descend(100)
    (holder,) = a.report().holders
    assert holder.site == line
    assert [it.library for it in holder.stack] == [True] * 32 + [False] * 16


def test_a_thread_that_runs_only_a_library_names_a_line_of_the_user():
    a, traced = Arena(trace=True), here()
    stack, started = sites.capture(), here()
    with ThreadPoolExecutor(1, initializer=a.install) as pool:
        kept = [pool.submit(np.ones, 256).result()]
        pool.submit(sites.inherit, stack).result()
        kept.append(pool.submit(np.ones, 128).result())
    assert [(it.site, it.nbytes) for it in a.report().holders] == [(traced, 2048), (started, 1024)]
    assert a.report().holders[0].stack[0].function == "ones"


def test_a_wrong_field_or_frame_is_named():
    report = Arena().report()
    with pytest.raises(ValueError, match=r"'site', 'module'.*not 'line'"):
        report.by("line")
    with pytest.raises(TypeError, match=r"not 1\.5"):
        report.by_frame(1.5)
    assert str(report.by("site")) == "No blocks."


@pytest.mark.parametrize("trace", [False, True])
def test_only_the_pins_that_stand_are_named(trace):
    a = Arena(trace=trace)
    block = a.alloc(64)
    first = a.hold(block, "first")
    a.pin(block, "logger")
    a.pin(block, "plotter")
    a.unpin(block)
    assert [it.label for it in a.report().holders[0].pinned_by] == ["first", "logger"]
    first.release()
    assert [it.label for it in a.report().holders[0].pinned_by] == ["logger"]
