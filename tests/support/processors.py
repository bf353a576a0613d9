"""Compiling the CPU's kernels as for an older processor, whose code this one can run."""

from contextlib import contextmanager

import pytest

jit = pytest.importorskip("doppler_engine.backends.cpu.llvm.jit")

_AVX2 = {"avx2", "fma", "f16c"}
# LLVM's name for each, and those of its features that the kernels ask about.
_FEATURES = {"haswell": _AVX2, "alderlake": _AVX2 | {"avxvnni"}, "skylake-avx512": _AVX2 | {"avx512f"}}
OLDER_PROCESSORS = [name for name, features in _FEATURES.items() if features <= jit.host().features]


@contextmanager
def as_on(processor):
    """None is this processor."""
    with pytest.MonkeyPatch.context() as patch:
        if processor:
            features = frozenset(_FEATURES[processor])
            patch.setattr(jit, "host", lambda: jit.Processor(processor, features, ""))
        yield
