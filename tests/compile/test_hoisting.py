"""An instruction moves up as far as its operands allow, and no further."""

import numpy as np

from graph.compile.ir import HOST
from graph.compile.passes.hoisting import hoisted
from graph.compile.record.tracer import planned
from graph.engines.dtypes import FLOAT32
from graph.engines.launch import Launch
from graph.engines.tensor import Tensor


def order(program, runs, kernels=None, tensors=None, **options):
    """Each word of the program is a launch, such as "a=bc", which writes a from b and c."""
    tensors = {name: planned((4,), FLOAT32) for name in "abcdefg"} | (tensors or {})
    code = {}
    for word in program.split():
        outs, ins = [[tensors[name] for name in side] for side in word.split("=")]
        code[word] = Launch((kernels or {}).get(word, "map"), outs, ins, label=word)
    runs = [[code[word] for word in run.split()] for run in runs]
    return " ".join(it.label for it in hoisted([*code.values()], runs, **options))


def test_it_stops_at_a_write_of_what_it_reads_and_at_any_use_of_what_it_writes():
    assert order("a= b= c= d=a", ["d=a"]) == "a= d=a b= c="
    assert order("a= b=d c= d=a", ["d=a"]) == "a= b=d d=a c="
    assert order("a= d= c= d=a", ["d=a"]) == "a= d= d=a c="
    assert order("a= b=a c= d=a", ["d=a"]) == "a= d=a b=a c="


def test_it_follows_another_that_moved():
    assert order("a= b= c=a d=c", ["c=a", "d=c"]) == "a= c=a d=c b="
    assert order("a= b=a c= e=a a=g", ["e=a", "a=g"]) == "a= e=a b=a a=g c="


def test_a_run_moves_as_one():
    assert order("a= b= c= d= e=b", ["d= e=b"]) == "a= b= d= e=b c="


def test_the_start_and_the_order_are_kept_on_request():
    program, runs = "a= b= c= d=b e=a", ["d=b", "e=a"]
    assert order(program, runs) == "a= e=a b= d=b c="
    assert order(program, runs, in_order=True) == "a= b= d=b e=a c="
    assert order(program, runs, start=3) == program
    assert order("a= b= c=", ["a="], start=2) == "a= b= c="


def test_python_may_write_its_inputs():
    assert order("a= b=a c= =a", ["=a"], kernels={"=a": HOST}) == "a= b=a =a c="


def test_lasting_buffers_that_overlap_are_one():
    array = np.zeros(8, np.float32)
    tensors = {"x": Tensor.of(array[:4]), "y": Tensor.of(array[2:6]), "z": Tensor.of(array[6:])}
    assert order("a= b=y c=z x=a", ["x=a"], tensors=tensors) == "a= b=y x=a c=z"
