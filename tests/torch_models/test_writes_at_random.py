"""Random programs of views and writes give eager PyTorch's values and gradients, or its errors."""

import random

import pytest
import torch
from support.lowered import assert_like_eager, run_eager, run_lowered

from graph import GraphError

VIEWS = [
    "{t}[{i}]",
    "{t}[..., {i}]",
    "{t}[(x[0, 0] > 0).long() * {i}]",
    "{t}[{i}:]",
    "{t}[..., ::2]",
    "{t}[None]",
    "{t}.transpose(0, -1)",
    "{t}.movedim(0, -1)",
    "{t}.reshape(-1)",
    "{t}.view(2, -1)",
    "{t}.expand(2, *{t}.shape)",
    "{t}.diagonal({i}, 0, -1)",
    "{t}.unfold(-1, 2, 2)",
    "{t}.chunk(2, -1)[{i}]",
    "{t}.unbind()[{i}]",
    "{t}.view_as({t})",
    "{t}.contiguous()",
    "torch.broadcast_tensors({u}, {t})[1]",
    "{t}.detach()",
    "{t}.data",
    "{t}.clone()",
    "torch.zeros_like({t})",
    "{t} + {u}",
]
# No op here saves what it reads, or eager's backward would refuse most of the programs.
WRITES = [
    "{t}.mul_(1.5)",
    "{t}.add_({u})",
    "{t}.add_({u}.sum())",
    "{t}.copy_({u})",
    "{t}.copy_({u}.mean())",
    "{t}.zero_()",
    "{t}.fill_({u}.sum())",
    "{t}[{i}] = {u}.sum()",
    "{t}[..., {i}] += {u}.mean()",
    "{t}[{i}] = {t}[0] * 2",
    "{t}[[{i}]] = {u}.mean()",
    "torch.add({u}, 1, out={t})",
    "{t}.data = {u}",
    "{t}.unsqueeze_(0)",
    "{t}.transpose_(0, -1)",
    "{t}.detach_()",
]
ARGUMENTS = ("x", "y", "buffer")


def function_of(lines, names):
    body = "".join(f"    {line}\n" for line in lines)
    results = ", ".join(f"{name} * 1" for name in names)
    scope = {"torch": torch}
    exec(f"def program({', '.join(ARGUMENTS)}):\n{body}    return [{results}]", scope)
    return scope["program"]


def arguments():
    generator = torch.Generator().manual_seed(0)
    x, y, buffer = torch.randn(3, 4, 4, generator=generator, dtype=torch.float64)
    return x.clone().requires_grad_(), y.clone().requires_grad_(), buffer.clone()


def is_ambiguous(line, scope):
    """Whether its result in eager depends on the order of a kernel, or on how memory is laid out,
    or changes the shape of a tensor of the caller's. We refuse those, which other tests show."""
    t, u = scope["t"], scope["u"]
    if "_(0" in line or "detach_" in line or ".data =" in line:
        is_argument = any(t is scope[name] for name in ARGUMENTS)
        others = [it for it in scope.values() if torch.is_tensor(it) and it._base is t]
        if "_(0" in line:
            return is_argument or "no_grad" in line
        moves = ".data =" in line and (
            t._is_view() or t.shape != u.shape or t.stride() != u.stride()
        )
        return bool(others) or moves or (is_argument and "detach_" in line)
    repeats = any(n > 1 and not stride for n, stride in zip(t.shape, t.stride()))
    reads_itself = torch._C._is_alias_of(t, u) and t is not u and "sum" not in line
    resizes = "out=" in line and t.shape != u.shape
    return repeats or reads_itself or resizes or not t.numel()


def random_program(seed, length):
    """Lines that eager runs, the names of their tensors, and the lines that it refused."""
    rng, refused = random.Random(seed), []
    lines, names = ["a = x * 2", "b = torch.ones(4, 4, dtype=x.dtype)"], [*ARGUMENTS, "a", "b"]
    while len(lines) < length:
        t, u, new = rng.choice(names + names[-3:] * 2), rng.choice(names), f"v{len(lines)}"
        writes = rng.random() < 0.5
        line = rng.choice(WRITES) if writes else f"{new} = {rng.choice(VIEWS)}"
        line = line.format(t=t, u=u, i=rng.randrange(2))
        line = f"with torch.no_grad(): {line}" if rng.random() < 0.15 else line
        scope = dict(zip(ARGUMENTS, arguments()), torch=torch)
        exec("\n".join(lines), scope)
        if writes and is_ambiguous(line, scope | {"t": scope[t], "u": scope[u]}):
            continue
        candidate = [*lines, line], names if writes else [*names, new]
        try:
            run_eager(function_of(*candidate), arguments())
        except (RuntimeError, IndexError, ValueError) as error:
            if "view" in str(error).lower() or "leaf" in str(error) or "out=" in str(error):
                refused.append(candidate)
        else:
            if writes or function_of(*candidate)(*arguments())[-1].ndim < 6:
                lines, names = candidate
    return lines, names, refused


@pytest.mark.filterwarnings("ignore:.*grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("seed", range(1, 17))
def test_a_random_program_is_like_eager(seed):
    lines, names, refused = random_program(seed, 16)
    print("\n".join(lines))
    assert_like_eager(function_of(lines, names), *arguments(), static=seed % 10 > 0)
    for program in refused[:1]:
        print("refused:", *program[0], sep="\n")
        with pytest.raises((RuntimeError, IndexError, ValueError, GraphError)):
            run_lowered(function_of(*program), arguments())
