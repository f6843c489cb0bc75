"""The kernels that follow indices, at sizes that many threads share."""

import numpy as np
import pytest
from support import launch

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize(("n", "width"), [(300, 1), (9000, 70), (1000, 300), (200, 2100)])
def test_rows_add_and_assign_in_order_on_any_number_of_threads(n, width):
    rng = np.random.default_rng(0)
    ids, rows = rng.zipf(1.3, n) % 200, rng.normal(size=(n, width)).astype("f")
    start = rng.normal(size=(200, width)).astype("f")
    sums, assigned = start.copy(), start.copy()
    np.add.at(sums, ids, rows)
    last = {id: i for i, id in enumerate(ids)}
    assigned[[*last]] = rows[[*last.values()]]
    either_end = np.broadcast_to((ids - 200 * (np.arange(n) % 2))[:, None], (1, *rows.shape))
    for threads in 1, 2, 6, 16:
        found = [start.copy() for _ in range(3)]
        launch.native("embedding_grad", [found[0]], [ids, rows], (), threads)
        launch.native("gather_grad", [found[1][None]], [either_end, rows[None]], (), threads)
        launch.native("scatter", [found[2][None]], [either_end, rows[None]], (True,), threads)
        assert [it.tobytes() for it in found] == [it.tobytes() for it in (sums, sums, assigned)]


@pytest.mark.parametrize("kernel", ["gather", "scatter"])
def test_threads_report_the_first_bad_index_in_row_major_order(kernel):
    indices = np.zeros((70, 900, 3), "int64").T
    indices[1, 500, 69], indices[1, 501:], indices[2, 0, 0] = 77, 88, 99
    table, picked = np.ones((3, 5, 70)), np.zeros(indices.shape)
    out, x, params = (picked, table, ()) if kernel == "gather" else (table, picked, (False,))
    for threads in 1, 2, 16:
        with pytest.raises(IndexError) as caught:
            launch.native(kernel, [out], [indices, x], params, threads)
        assert caught.value.args[:2] == (77, 5) and table.all() and not picked.any()


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("width", [1, 37, 64, 2100])
def test_the_norm_of_some_rows_has_the_bits_of_the_whole_table(width, dtype):
    rng, found, expected = np.random.default_rng(0), np.array(np.nan), np.array(np.nan)
    rows, values = np.sort(rng.integers(0, 300, 200)), rng.lognormal(0, 2, (200, width))
    values, table, other = (
        values.astype(dtype),
        np.zeros((300, width), dtype),
        rng.normal(size=5000),
    )
    for row, value in zip(rows, values):
        table[row] = value
    launch.native("sum_row_squares", [found], [other, None, values, rows, other, None], (), 2)
    launch.native("sum_squares", [expected], [other, table, other])
    assert found == expected
