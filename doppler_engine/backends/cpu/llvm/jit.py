"""JIT compilation of a kernel's Python function to machine code."""

import platform
import struct
import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding as llvm

from doppler_engine.backends.cpu.llvm.code import Code

_X86_NEEDS = {"avx2", "fma", "f16c"}
_COMPILING = threading.Lock()


class Processor(NamedTuple):
    name: str
    features: frozenset[str]
    flags: str  # LLVM's list of the features that it has and lacks


class Kernel(NamedTuple):
    address: int
    arguments: struct.Struct
    engine: Any  # which owns the code


@cache
def host() -> Processor:
    features, simd = llvm.get_host_cpu_features(), np.show_config(mode="dicts")["SIMD Extensions"]
    # LLVM does not report ARM's dot products on every system, and NumPy does.
    if "ASIMDDP" in (*simd["baseline"], *simd.get("found", ())):
        features["dotprod"] = True
    return Processor(llvm.get_host_cpu_name(), frozenset(filter(features.get, features)), features.flatten())


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def obstacle() -> str | None:
    """Why these kernels cannot run here."""
    if not is_x86() and platform.machine().lower() not in ("aarch64", "arm64"):
        return f"they are for x86-64 and ARM64, not {platform.machine()}"
    if is_x86() and (lacking := _X86_NEEDS - host().features):
        return f"this CPU lacks {', '.join(sorted(lacking))}"
    try:
        llvm.check_jit_execution()
    except OSError:
        return "this system forbids code that is made at run time"
    return None


def tile_lanes() -> int:
    """A tile's width: the floats in two registers, or four on ARM. A quarter as many accumulators fit in registers."""
    return 32 if "avx512f" in host().features else 16


def compiler() -> str:
    return f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}"


def compile_kernel(emit: Callable[..., None], *constants: Hashable) -> Kernel:
    """Compiles a kernel for these constants, once in a process."""
    with _COMPILING:
        return _compile(host(), emit, constants)


@cache
def _compile(processor: Processor, emit: Callable[..., None], constants: tuple[Hashable, ...]) -> Kernel:
    code = Code(emit.__name__)
    emit(code, *constants)
    code.builder.ret_void()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(processor.name, processor.flags, opt=2, jit=True)
    module = llvm.parse_assembly(str(code.module))
    module.verify()
    # The kernels are vectorised already, and leaving out the other passes saves most of the compiler's time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return Kernel(engine.get_function_address(emit.__name__), struct.Struct(code.layout), engine)
