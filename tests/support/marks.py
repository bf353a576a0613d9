"""Cases that the README's test command leaves out, and the driver that tests of a GPU use."""

import os

import pytest

GPU = os.environ.get("DOPPLER_TEST_GPU", "wgpu")
ON_GPU = f"backend={GPU}"
# The software `fma` is slow to compile, so these are the shortest forms. The kernel table holds the others to them.
EXACT_IN_SOFTWARE = [
    "backend=wgpu",
    "kernels=portable",
    "kernels.fma=software",
    "kernels.product=[{when:[],kernel:row}]",
    "kernels.row_product=[{when:[],tokens:1,rows:2,unroll:1}]",
    "kernels.decode_attention={keys:16,heads:1}",
    "kernels.prefill_attention={queries:4,keys:64}",
]


def thorough(*values, when=True, id=None):
    return pytest.param(*values, marks=[pytest.mark.thorough] * when, id=id)


def hardware(*values):
    return pytest.param(*values, marks=pytest.mark.hardware)


def emulated_or_real(names, emulated=((),), larger=()):
    """Parametrizes the `on_cuda` fixture with those arguments. All cases run on a card, and some on the emulator."""
    cases = [pytest.param("emulator", *case, marks=pytest.mark.cuda) for case in emulated]
    cases += [hardware("card", *case) for case in (*emulated, *larger)]
    return pytest.mark.parametrize(("on_cuda", *names), cases, indirect=["on_cuda"])
