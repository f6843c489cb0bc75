"""Three memory bugs, each found by the tool that is made for it.

python examples/find_a_leak.py [--picture leak.html]
"""

import argparse
from typing import Any

import numpy as np

from arena import Arena
from graph import Builder, GraphError, Node, Parameter, ops

rng = np.random.default_rng(0)
WEIGHT = rng.standard_normal((64, 512), np.float32)
BATCH = rng.standard_normal((256, 64), np.float32)


def a_view_keeps_its_whole_array() -> None:
    history = []

    def step() -> None:
        logits = np.tanh(BATCH @ WEIGHT)
        history.append(logits[0, :4])  # the bug: four numbers, and a view of 512 KiB

    a = Arena(trace=True)
    with a.use():
        step()  # the first step makes what is meant to last
        before = a.report()
        for _ in range(20):
            step()
    print(a.report(since=before))
    print("The fix: history.append(logits[0, :4].copy())")


def a_pin_holds_the_floor_up(picture: str | None) -> None:
    a = Arena(trace=True)
    with a.record() as recording:
        for step in range(6):
            with a.step():
                hidden = np.matmul(BATCH, WEIGHT, out=a.empty((256, 512), label="hidden"))
                active = np.maximum(hidden, 0, out=a.empty((256, 512), label="active"))
                means = np.mean(active, axis=0, out=a.empty(512, label="means"))
                if step == 1:
                    a.pin(means, "logger")  # the bug: nothing unpins it
    print(a.report())
    try:
        a.assert_unpinned()
    except AssertionError as error:
        print(f"assert_unpinned: {error}")
    if picture:
        recording.save(picture)
        print(f"Wrote {picture}.")


class Cube(Node):
    def forward(self, x: Any) -> Any:
        self.square = np.multiply(x, x, out=self.empty(x.shape, x.dtype))  # the bug: not saved
        return self.square * x

    def backward(self, grad: Any, x: Any) -> tuple[Any]:
        return (3 * self.square * grad,)


def a_node_reads_a_dead_block() -> None:
    def gradient(reset: bool, check: bool = False) -> Any:
        w = Parameter(np.array([1, 2, 3], "float32"))
        b = Builder(Arena(poison=True), check=check)
        g = b.build(ops.sum(b.add(Cube(), w)))
        g.forward()
        if reset:
            g.arena.reset(retain=True)
        g.backward()
        return w.grad

    print("with no reset:                  ", gradient(reset=False))
    print("with a reset between the passes:", gradient(reset=True))
    try:
        gradient(reset=False, check=True)
    except GraphError as error:
        print(f"with check=True, and no reset:\n  {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", metavar="PAGE.html", help="draw the second bug")
    picture = parser.parse_args().picture
    print("1. A NumPy loop that grows\n")
    a_view_keeps_its_whole_array()
    print("\n2. A loop whose resets stop giving memory back\n")
    a_pin_holds_the_floor_up(picture)
    print("\n3. A gradient that is right until the arena is reset\n")
    a_node_reads_a_dead_block()


if __name__ == "__main__":
    main()
