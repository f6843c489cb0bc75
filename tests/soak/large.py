"""An array with more elements than 32 bits can count."""

import numpy as np

from graph import Builder, ops


def large(rows=2**21 + 3, width=1024):
    b = Builder()
    x = b.input("column") + b.input("row")
    product = x @ np.ones((width, 2), "float32")
    outputs = ops.max(x), product[-1], ops.softmax(x)[-1, -1] + 0, ops.sum(x, axis=1)[-1]
    column = (np.arange(rows, dtype="float32") % 5)[:, None]
    column[-1] = 9
    got = b.build(*outputs).compile()(column, np.ones(width, "float32"))
    assert [value.tolist() for value in got] == [10, [10 * width] * 2, 1 / width, 10 * width]
    print(f"an array of {rows * width:,} elements")
