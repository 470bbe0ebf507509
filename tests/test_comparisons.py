"""Each comparison that the tests have written for themselves must fail on a planted fault.

The others are ``assert_close``, ``assert_allclose``, ``approx`` or ``==``, with a tolerance of 2% at most.
"""

import math
import random

import pytest
import torch

import formulas

FAULTS = {
    "nan": lambda x: x * math.nan,
    "infinite": lambda x: x + math.inf,
    "zero": lambda x: x * 0,
    "negated": lambda x: -x,
    "doubled": lambda x: x * 2,
}
pytestmark = pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)


@pytest.mark.needs("megatron-core")
def test_layouts(fault):
    from megatron_cases.layout_table import largest_error

    right = [[2.0, 1.0], [1.5, 0.5]]
    assert largest_error(right, right) == 0
    for step, place in ((0, 0), (0, 1), (1, 0), (1, 1)):
        wrong = [list(pair) for pair in right]
        wrong[step][place] = fault(wrong[step][place])
        assert largest_error(wrong, right) > 0.5


@pytest.mark.needs("transformers")
def test_sweeps(fault):
    from sweeps import common

    loss, gradients = right = 2.0, {"a": torch.ones(3), "b": torch.full((2,), 0.01)}
    assert common.error_between(right, right) == 0
    for wrong in [(fault(loss), gradients), *((loss, {**gradients, key: fault(x)}) for key, x in gradients.items())]:
        assert common.error_between(wrong, right) > common.TOLERANCE


@pytest.mark.needs("transformers")
def test_beside_stock(fault):
    from beside_stock import assert_agree

    right = [torch.ones(2), torch.full((2,), 1e-6), 3.0]
    assert_agree(right, right)
    for place in range(3):
        wrong = [fault(value) if index == place else value for index, value in enumerate(right)]
        with pytest.raises(AssertionError):
            assert_agree(wrong, right)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_in_backward", [False, True])
def test_formulas(fault, dtype, is_in_backward):
    for seed in range(20):
        size = 10 ** random.Random(seed).uniform(-6, 2)

        def plain(x, size=size):
            return x.sin() * size

        def kernel(x):
            if not is_in_backward:
                return fault(plain(x))
            (x := x.view_as(x)).register_hook(fault)
            return plain(x)

        inputs = formulas.leaves(dtype, (30,))
        formulas.compare(plain, plain, inputs, seed)
        with pytest.raises(AssertionError):
            formulas.compare(kernel, plain, inputs, seed)
