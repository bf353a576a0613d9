"""Compiling a kernel with NVRTC, which needs no GPU. What it makes is kept on disk."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from cuda.bindings import nvrtc

from doppler_engine.backends.gpu.cuda import translate
from doppler_engine.backends.gpu.shaders import Shader
from doppler_engine.bundled import KERNELS
from doppler_engine.errors import RunError
from doppler_engine.storage import cache_folder, write_bytes

# The arithmetic fuses nothing but its own `fma`, and flushes subnormals.
_OPTIONS = (b"--fmad=false", b"--ftz=true", b"--std=c++20", b"--device-as-default-execution-space", b"-w")
_DIGEST_BYTES = 32


@cache
def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


@cache
def _headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted((KERNELS / "cuda").glob("*.cuh"))}


@cache
def toolchain_digest() -> str:
    """Of all that stands between a kernel's source and its machine code."""
    parts = Path(translate.__file__).read_bytes(), _headers(), _OPTIONS, version()
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def compile_shader(shader: Shader, architecture: int) -> bytes:
    source, headers = translate.translate(shader.source).encode(), _headers()
    _, program = nvrtc.nvrtcCreateProgram(source, b"kernel.cu", len(headers), [*headers.values()], [*headers])
    try:
        options = [*_OPTIONS, f"--gpu-architecture=sm_{architecture}".encode()]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            raise RunError(f"cannot compile {shader.variant} for CUDA: {log[:-1].decode()[:2000]}")
        nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def machine_code(shader: Shader, architecture: int) -> bytes:
    """A kept file begins with its digest, since the driver may crash on a damaged one."""
    path = cache_folder("cuda") / f"{toolchain_digest()[:16]}-sm_{architecture}" / f"{shader.sha256}.cubin"
    with suppress(OSError):
        kept = path.read_bytes()
        if hashlib.sha256(code := kept[_DIGEST_BYTES:]).digest() == kept[:_DIGEST_BYTES]:
            return code
    code = compile_shader(shader, architecture)
    with suppress(OSError, RunError):  # without a cache, it is only slower
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, hashlib.sha256(code).digest() + code)
    return code
