"""The CPU's compiled kernels against NumPy's, and their forms against each other."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from doppler_engine.backends.cpu.threads import ThreadPool
from doppler_engine.config.sections import CompiledKernelsConfig
from tests.kernels.cases import ProductCase
from tests.kernels.table import ATTENTIONS, BLOCK_CASES, EXPERTS, LONG_CONTEXT, PRODUCTS
from tests.support.plans import COMPILED, STOCK, logits_of
from tests.support.processors import OLDER_PROCESSORS, as_on

jit = pytest.importorskip("doppler_engine.backends.cpu.llvm.jit")
pytestmark = pytest.mark.usefixtures("compiler")

from doppler_engine.backends.cpu.llvm.code import I64  # noqa: E402
from doppler_engine.backends.cpu.llvm.spin_pool import SpinPool  # noqa: E402

CASES = PRODUCTS | ATTENTIONS | BLOCK_CASES
CASES |= {
    "experts": EXPERTS,
    "long_context": replace(LONG_CONTEXT, lengths=(2100,)),
    "even_bf16": ProductCase(inputs=2382, outputs=131, tokens=111, norm="rms"),
    "even_f16": ProductCase(inputs=78, outputs=67, tokens=7, format="f16", other_format="f16", epilogue="gate"),
    "wide_neighbours": replace(ATTENTIONS["f16"], head_dim=80, is_interleaved=True),
    "one_byte_of_int4_left": replace(CASES["int8_keys_int4_values"], head_dim=18),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_kernel_matches_numpy(case):
    """Those that attend begin with prompt tokens. The others have one kernel for both classes of token."""
    expected, found = (logits_of(config, *case.build()) for config in (STOCK, COMPILED))
    np.testing.assert_allclose(found, expected, rtol=0, atol=case.tolerance * np.abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize("name", ["grouped", "short_window", "long_window"])
def test_attention_bits_do_not_depend_on_chunks_or_pages(name):
    cases = (replace(CASES[name], chunk=chunk, page_size=page) for chunk, page in ((45, 7), (1, 64), (200, 1)))
    assert len({logits_of(COMPILED, *case.build()).tobytes() for case in cases}) == 1


def test_no_tile_or_number_of_threads_changes_a_bit():
    work = CASES["even_bf16"].build()
    configs = (
        replace(
            STOCK, kernels=CompiledKernelsConfig("compiled", *tiles), backend=replace(STOCK.backend, threads=threads)
        )
        for *tiles, threads in ((8, 96, 2), (1, 2, 5), (6, 37, 1))
    )
    assert len({logits_of(config, *work).tobytes() for config in configs}) == 1


@pytest.mark.parametrize("processor", OLDER_PROCESSORS[:1])
def test_code_for_narrow_registers_gives_the_same_bits(processor):
    works = [CASES[name].build() for name in ("even_bf16", "even_f16", "head_norms")]
    expected = [logits_of(COMPILED, *work).tobytes() for work in works]
    with as_on(processor):
        assert [logits_of(COMPILED, *work).tobytes() for work in works] == expected


def test_each_item_of_each_job_is_done_once_before_the_job_returns():
    def count(code):
        [counts] = code.takes_arrays(I64)
        counts[code.item] += 1

    with closing(ThreadPool(4)) as workers:
        pool, kernel = SpinPool(workers), jit.compile_kernel(count)
        for job in range(20_000):
            pool.run(kernel, items := job % 50, 10**9, counts := np.zeros(50, np.int64))
            assert counts.tolist() == [1] * items + [0] * (50 - items)
