"""Every kernel translates and compiles, and what it then computes has the CPU's bits."""

from dataclasses import replace

import numpy as np
import pytest

from doppler_engine.backends.gpu.cuda.translate import translate
from doppler_engine.loading.conformance import conforms
from tests.cuda.test_tensor_cores import run
from tests.kernels.table import BLOCK_CASES, INT8_TABLE
from tests.support.marks import emulated_or_real
from tests.support.plans import COMPILED, in_int8


@emulated_or_real([])
def test_the_translated_kernels_conform(on_cuda):
    assert conforms(on_cuda())


@emulated_or_real(["name"], [["two_formats"], ["int8_keys_int4_values"], ["act_order"], ["fp8"]])
def test_translated_bit_fields_give_the_cpus_bits(name, on_cuda):
    work = BLOCK_CASES[name].build()
    np.testing.assert_array_equal(run(on_cuda(), *work), run(COMPILED, *work))


_INT8 = {entry.name: entry for entry in INT8_TABLE}


@emulated_or_real(
    ["name"], [["experts-tiled"], ["mxfp4-row"], ["int4-row"]], [[name] for name in _INT8 if name.startswith("q")]
)
def test_translated_int8_kernels_give_the_cpus_bits(name, on_cuda):
    config, work = (
        replace(on_cuda("int8", int8_tensor_product=()), kernels=_INT8[name].kernels),
        _INT8[name].case.build(),
    )
    np.testing.assert_array_equal(run(config, *work), run(in_int8(COMPILED), *work))


@pytest.mark.parametrize("statement", ["switch x { default {} }", "let p = *x;", "x = (1"])
def test_wgsl_beyond_the_subset_is_refused(statement):
    with pytest.raises(SyntaxError, match="cannot translate"):
        translate(f"@compute @workgroup_size(1) fn main() {{ {statement} }}")
