"""einsum against PyTorch on random equations, and what it launches."""

from itertools import product
from math import prod

import numpy as np
import pytest
from support.models import assert_same_bits, builder

from graph import GraphError, Parameter, ops
from graph.ops.contraction import contraction_order


def random_call(rng):
    """It has diagonals, private sums, scalars, sizes of 0 and 1, and ellipses that broadcast."""
    sizes = dict(zip("abcDe", rng.choice([0, 1, 2, 3, 4], 5, p=[0.02, 0.13, 0.35, 0.35, 0.15])))
    terms, shapes = [], []
    for _ in range(rng.choice([1, 2, 3, 4, 9], p=[0.1, 0.5, 0.25, 0.12, 0.03])):
        letters = [*rng.choice([*sizes], rng.integers(5), replace=rng.random() < 0.3)]
        own = {letter: 1 if rng.random() < 0.1 else n for letter, n in sizes.items()}
        shape = [own[letter] for letter in letters]
        if rng.random() < 0.2:
            at = rng.integers(len(letters) + 1)
            letters.insert(at, "...")
            shape[at:at] = [(), (3,), (2, 1), (2, 3)][rng.integers(4)]
        terms.append("".join(letters))
        shapes.append(shape)
    subscripts = ",".join(terms)
    if rng.random() < 0.8:
        kept = [part for part in (*sizes, "...") if part in subscripts and rng.random() < 0.6]
        subscripts += "->" + "".join(rng.permutation(kept))
    return subscripts, [np.asarray(rng.normal(size=shape)) for shape in shapes]


def test_random_equations_and_their_gradients(seed=0):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(seed)
    for _ in range(50):
        subscripts, arrays = random_call(rng)
        tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
        want = torch.einsum(subscripts, *tensors)
        weight = np.asarray(rng.normal(size=want.shape))
        want_grads = torch.autograd.grad(want, tensors, torch.from_numpy(weight))

        # Each operand is a permuted view, and some are frozen.
        orders = [rng.permutation(x.ndim).tolist() for x in arrays]
        leaves = [
            Parameter(x.transpose(np.argsort(order).astype(int)), requires_grad=rng.random() < 0.8)
            for x, order in zip(arrays, orders)
        ]
        views = [ops.transpose(leaf, order) for leaf, order in zip(leaves, orders)]
        y = ops.einsum(subscripts, *views)
        g = builder().build((y * weight).sum(), y, *ops.grad(y, views, weight))
        _, got, *nested = g.forward()
        g.backward()
        pairs = [(got, want), *zip(nested, want_grads)]
        for leaf, order, grad in zip(leaves, orders, want_grads):
            pairs += [(leaf.grad.transpose(order), grad)] if leaf.requires_grad else []
        for ours, theirs in pairs:
            np.testing.assert_allclose(
                ours, theirs.detach().numpy(), 1e-10, 1e-10, err_msg=subscripts, strict=True
            )
        assert_same_bits(g.compile()()[1], got)


def launches(subscripts, *shapes):
    b = builder()
    g = b.build(ops.einsum(subscripts, *[Parameter(np.ones(shape)) for shape in shapes]))
    return [row.kernel for row in g.compile().profile().rows if "einsum" in row.node]


@pytest.mark.parametrize(
    ("subscripts", "shapes", "kernels"),
    [
        ("ij->ji", [(3, 4)], []),
        ("iij->ji", [(3, 3, 4)], []),
        ("ij,kj->ki", [(3, 4), (5, 4)], ["matmul"]),
        ("bqhd,bkhd->bhqk", [(2, 3, 4, 5), (2, 6, 4, 5)], ["matmul"]),
        ("bhqk,bkhd->bqhd", [(2, 4, 3, 6), (2, 6, 4, 5)], ["matmul"]),
        ("bthd,hde->bte", [(2, 3, 4, 5), (4, 5, 6)], ["matmul"]),
        ("bchw,oc->bohw", [(2, 3, 4, 5), (6, 3)], ["matmul"]),
        ("bcl,oc->bol", [(2, 3, 4), (60, 3)], ["map", "matmul"]),
        ("ij,jk->k", [(3, 4), (4, 5)], ["reduce", "matmul"]),
    ],
)
def test_an_operand_is_copied_only_where_that_pays(subscripts, shapes, kernels):
    assert launches(subscripts, *shapes) == kernels


def multiplications(terms, output, sizes):
    labels, total = list(terms), 0
    for left, right, result in contraction_order(terms, output, sizes):
        total += prod(sizes[label] for label in set(labels[left] + labels[right]))
        labels.append(result)
    assert labels[-1] == output
    return total


def test_a_chain_of_matrices_is_multiplied_in_the_cheapest_order():
    def cheapest(n):
        splits = range(1, len(n) - 1)
        costs = [cheapest(n[: i + 1]) + cheapest(n[i:]) + n[0] * n[i] * n[-1] for i in splits]
        return min(costs, default=0)

    for n in product((2, 30), (5, 90), (3, 40), (7, 60), (4, 50)):
        assert multiplications(["ab", "bc", "cd", "de"], "ae", dict(zip("abcde", n))) == cheapest(n)


def test_a_long_chain_that_ends_in_a_vector_multiplies_no_two_matrices():
    letters = "abcdefghijklmnopqrst"
    terms = [letters[i : i + 2] for i in range(len(letters))]
    assert multiplications(terms, "a", dict.fromkeys(letters, 100)) == 19 * 100**2


def test_only_what_the_needed_gradients_read_is_saved():
    b, x = builder(), np.ones((16, 16), "float32")
    g = b.build(ops.einsum("ij,jk", b.input("x", requires_grad=True), b.input("frozen")))
    g.forward(x, x)
    assert g.arena.stats().pinned_bytes == x.nbytes


@pytest.mark.parametrize(
    ("subscripts", "shapes", "message"),
    [
        (None, [(2,)], "the subscripts come first, as a string"),
        ("i1", [(2, 2)], "'i1' in the subscripts 'i1' must be letters"),
        ("...i...", [(2,)], r"at most one '\.\.\.'"),
        ("i->i->i", [(2,)], "'i->i' in the subscripts"),
        ("ij,jk", [(2, 2)], "are for 2 operands, not 1"),
        ("ij->ii", [(2, 2)], "has 'i' twice"),
        ("ij->k", [(2, 2)], "has 'k' and no operand has"),
        ("ij,j", [(2, 3), (3, 1)], r"operand 1 has shape \(3, 1\), which does not fit .* 'j'"),
        ("ij,jk", [(2, 3), (4, 5)], "'j' has size 4 in operand 1, and 3 before that"),
        ("ii", [(1, 3)], "'i' has size 3 in operand 0, and 1 before that"),
        ("...i,...i", [(2, 3), (4, 3)], r"an axis of '\.\.\.' has size 4"),
        ("abcde,fghij", [(1,) * 5] * 2, "has 10 axes, and the limit is 8"),
    ],
)
def test_bad_input_names_the_cause(subscripts, shapes, message):
    with pytest.raises(GraphError, match=f"^einsum.*{message}"):
        builder().build(ops.einsum(subscripts, *map(np.ones, shapes))).forward()
