"""Sizes, counted as WebGPU counts them."""

from types import SimpleNamespace

import jinja2
import pytest

from doppler_engine.backends.wgpu import shaders
from doppler_engine.backends.wgpu.adapters import Adapter


@pytest.mark.parametrize(("limit", "usable"), [(2**27, 2**27), (2**31 - 4, 2**31 - 16), (2**31 - 1, 2**31 - 16)])
def test_the_largest_buffer_still_fits_a_binding_once_it_is_rounded_up(limit, usable):
    handle = SimpleNamespace(limits={"max-storage-buffer-binding-size": limit, "max-buffer-size": 2**40})
    assert Adapter("card", "GPU", "driver", frozenset(), handle).max_binding_bytes == usable


def test_each_workgroup_variable_takes_whole_units_of_16_bytes(monkeypatch):
    source = "var<workgroup> a: array<f32, 5>;\nvar<workgroup> b: array<vec4<f32>, 2>;\n@workgroup_size(1)"
    environment = jinja2.Environment(loader=jinja2.DictLoader({"two_arrays.wgsl": source}))
    monkeypatch.setattr(shaders, "_environment", lambda: environment)
    assert shaders.specialise("two_arrays").workgroup_bytes == 32 + 32
