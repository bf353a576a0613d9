"""Every kernel translates and compiles, and what it then computes has the CPU's bits."""

import numpy as np
import pytest

from doppler_engine.backends.gpu.cuda.translate import translate
from doppler_engine.loading.conformance import conforms
from tests.cuda.test_tensor_cores import run
from tests.kernels.table import BLOCK_CASES
from tests.support.marks import emulated_or_real
from tests.support.plans import COMPILED


@emulated_or_real([])
def test_the_translated_kernels_conform(on_cuda):
    assert conforms(on_cuda())


@emulated_or_real(["name"], [["two_formats"], ["int8_keys_int4_values"]])
def test_translated_bit_fields_give_the_cpus_bits(name, on_cuda):
    work = BLOCK_CASES[name].build()
    np.testing.assert_array_equal(run(on_cuda(), *work), run(COMPILED, *work))


@pytest.mark.parametrize("statement", ["switch x { default {} }", "let p = *x;", "x = (1"])
def test_wgsl_beyond_the_subset_is_refused(statement):
    with pytest.raises(SyntaxError, match="cannot translate"):
        translate(f"@compute @workgroup_size(1) fn main() {{ {statement} }}")
