"""The templates in `kernels/`, specialised into WGSL."""

import hashlib
import math
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import count
from typing import Any

import jinja2

from doppler_engine.arrays import round_up
from doppler_engine.backends import arithmetic, int8
from doppler_engine.backends.planes import LAYOUTS
from doppler_engine.bundled import KERNELS

_BINDING = re.compile(r"var<storage, (read|read_write)> (\w+):")
_SHARED_ARRAY = re.compile(r"var<workgroup> \w+: array<(.+)>;")
_DYNAMIC_BYTES = re.compile(r"const DYNAMIC_BYTES = (\d+)u;")
_WORKGROUP_SIZE = re.compile(r"@workgroup_size\((\d+)\)")


@dataclass(frozen=True)
class Shader:
    kernel: str
    source: str
    bindings: tuple[str, ...]
    writable: tuple[bool, ...]
    threads: int
    workgroup_bytes: int
    dynamic_bytes: int  # further shared memory, which only CUDA has
    sha256: str

    @property
    def variant(self) -> str:
        """Its name in a printed plan, a trace and a receipt."""
        return f"{self.kernel}.{self.sha256[:8]}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(KERNELS),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals["halvings"] = lambda size: [size >> shift for shift in range(1, size.bit_length())]
    environment.globals |= {"arithmetic": arithmetic, "int8": int8, "layouts": LAYOUTS, "gcd": math.gcd}
    return environment


@cache
def templates_sha256() -> str:
    """Of all templates, and so the same whatever sizes they are specialised for."""
    paths = sorted(path for path in KERNELS.rglob("*") if path.suffix in (".wgsl", ".cu", ".cuh"))
    return hashlib.sha256("\0".join(path.read_text("utf-8") for path in paths).encode()).hexdigest()


@lru_cache(maxsize=512)
def specialise(kernel: str, **parameters: Any) -> Shader:
    numbers = count()
    template = _environment().get_template(kernel + (".cu" if kernel.startswith("cuda/") else ".wgsl"))
    source = template.render(binding=lambda: f"@group(0) @binding({next(numbers)})", **parameters)
    bindings = _BINDING.findall(source)
    return Shader(
        kernel=kernel,
        source=source,
        bindings=tuple(name for _, name in bindings),
        writable=tuple(access == "read_write" for access, _ in bindings),
        threads=int(_WORKGROUP_SIZE.findall(source)[0]),
        # WebGPU counts each variable in whole units of 16 bytes.
        workgroup_bytes=sum(
            round_up(math.prod([16 if "vec4" in kind else 4, *map(int, re.findall(r", (\d+)", kind))]), 16)
            for kind in _SHARED_ARRAY.findall(source)
        ),
        dynamic_bytes=sum(map(int, _DYNAMIC_BYTES.findall(source))),
        sha256=hashlib.sha256(source.encode()).hexdigest(),
    )
