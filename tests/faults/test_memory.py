"""What cannot fit the host is refused before it loads, and what fits takes no more than it uses."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

import doppler_engine as de
from doppler_engine.backends import host_memory
from doppler_engine.backends.cpu import program
from tests.support.faults import Trap


def figures(error):
    return [int(number.replace(",", "")) for number in re.findall(r"\b\d+(?:,\d{3})+", str(error))]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["generate", "score", "train", "network"])
def test_a_refusal_states_the_bytes_that_a_load_takes_and_reads_no_matrix(kind, small_run, monkeypatch):
    config = small_run(kind)
    metrics = de.run(config).metrics
    with monkeypatch.context() as patch:
        patch.setattr(host_memory, "free_bytes", lambda: 1000)
        patch.delattr("doppler_engine.backends.cpu.kernel_set.KernelSet.matrix")
        with pytest.raises(de.RunError, match=r"needs [\d,]+ bytes .* only 1,000 are free") as refusal:
            de.run(config)
    needed, *parts, _ = figures(refusal.value)
    rest = 16 * metrics["trained_parameters"] if kind == "train" else metrics["cache_bytes"]
    assert (needed, parts[:2]) == (sum(parts), [metrics["weight_bytes"], rest])
    monkeypatch.setattr(host_memory, "free_bytes", lambda: needed)
    assert de.run(config).results


def test_weights_that_a_sweep_has_loaded_are_not_counted_again(doppler, experiment, configure, monkeypatch):
    metrics = de.run(configure("kv_cache.num_pages=16")).metrics
    free = iter([metrics["weight_bytes"] + metrics["cache_bytes"], metrics["cache_bytes"]])
    monkeypatch.setattr(host_memory, "free_bytes", lambda: next(free))
    assert doppler("sweep", experiment, "scheduler.max_batch=1,2", "kv_cache.num_pages=16")[0] == 0
    assert next(free, None) is None


@pytest.mark.thorough
def test_a_cache_takes_memory_only_where_it_is_used(experiment):
    script = f"""
import psutil, doppler_engine as de
for pages in (64, 50_000):
    with de.Engine(de.load_config({str(experiment)!r}, [f"kv_cache.num_pages={{pages}}"])):
        print(psutil.Process().memory_info().rss)
"""
    # This has glibc clear every block, as it otherwise does with those that an earlier load has freed.
    environment = os.environ | {"MALLOC_PERTURB_": "1"}
    small, large = map(int, subprocess.check_output([sys.executable, "-c", script], env=environment).split())
    assert large - small < 32 * 2**20


def test_a_software_adapter_has_only_the_hosts_memory(adapter, configure, monkeypatch):
    monkeypatch.setattr(type(adapter), "is_software", True)
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 1000)
    monkeypatch.delattr("doppler_engine.backends.gpu.wgpu.device.WgpuDevice.create_buffer")
    with pytest.raises(de.RunError, match=r"needs [\d,]+ bytes .* only 1,000 are free"):
        de.Engine(configure("backend=wgpu"))


@pytest.mark.parametrize(
    ("line", "root", "limit", "held", "unlimited"),
    [
        ("0::/job/step", ".", "memory.max", "anon", "max"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss", 2**62),
    ],
)
def test_the_limit_of_a_container_counts(line, root, limit, held, unlimited, tmp_path, monkeypatch):
    for level, most in (("job", 5000), ("job/step", unlimited)):
        (group := tmp_path / root / level).mkdir(parents=True)
        (group / limit).write_text(f"{most}\n")
        (group / "memory.stat").write_text(f"file 3000\n{held} 1000\n")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=200))
    monkeypatch.setattr(sys, "platform", "linux")
    assert host_memory.free_bytes() == 4200


@pytest.mark.parametrize(
    ("owner", "name", "words"),
    [(program, "Store", "for the weights and the cache"), (program.Program, "_product", "for a step; lower")],
)
def test_an_allocation_that_fails_is_named(owner, name, words, doppler, experiment, monkeypatch):
    Trap(MemoryError, False, 1).set_on(monkeypatch, owner, name)
    status, _, errors = doppler("run", experiment)
    assert (status, f"error: not enough memory {words}" in errors) == (1, True)
