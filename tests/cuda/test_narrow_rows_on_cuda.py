"""The CUDA row kernels on bfloat16."""

from support.narrow_rows import check_narrow_addend, check_narrow_rows
from support.on_device import launch_on_gpu


def test_every_mix_of_operands_rounds_once(gpu):
    check_narrow_rows(launch_on_gpu)


def test_an_addend_joins_the_gradient_as_it_would_be_stored(gpu):
    check_narrow_addend(launch_on_gpu)
