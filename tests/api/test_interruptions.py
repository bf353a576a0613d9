"""Ctrl-C, threads and fork."""

import contextlib
import linecache
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import doppler_engine as de
from doppler_engine.loading import model_cache
from tests.support import tiny
from tests.support.adapters import using, write_peft
from tests.support.marks import ON_GPU, hardware, thorough

PACKAGE = str(Path(de.__file__).parent)
PROMPTS = ["A prompt of more than one page of the cache.", "A prompt of more than one page, and another."]
SAMPLED = ("sampling.temperature=1", "sampling.max_tokens=5", "sampling.stop_token_ids=[]")


@contextlib.contextmanager
def interrupted_at(line):
    """Raises at the so-manieth line that the package or contextlib runs on this thread. Yields the count."""
    lines = count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith((PACKAGE, contextlib.__file__)):
            return None
        # The line event of a `with` also comes ahead of its exit, where a signal cannot.
        if event == "line" and not is_with(frame) and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    def is_with(frame):
        return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(None)


def calls(engine):
    return engine.generate(PROMPTS), engine.score(PROMPTS[:1]), "".join(engine.stream(PROMPTS[0], seed=2))


@pytest.mark.parametrize(
    ("backend", "points"),
    [("numpy", 10), thorough("numpy", 100), ("wgpu", 25), hardware("numpy", 1500), hardware("wgpu", 1500)],
    indirect=["backend"],
)
def test_ctrl_c_at_any_line_ends_only_that_call(backend, points, configure, monkeypatch):
    kept = []  # as a notebook keeps the last traceback, and all of its frames
    with de.Engine(configure(backend, *SAMPLED, "speculative=ngram", using(write_peft("a")))) as engine:
        expected = calls(engine)
        monkeypatch.delattr(model_cache, "open_backend")
        engine._core.release()  # so that the count covers a rebuild
        with interrupted_at(-1) as lines:
            calls(engine)
            total = next(lines)
        for line in range(0, total, total // points):
            engine._core.release()
            try:
                with interrupted_at(line):
                    calls(engine)
            except KeyboardInterrupt as error:
                kept.append(error)
            with ThreadPoolExecutor(1) as other:
                assert other.submit(calls, engine).result() == expected, line
    assert len(kept) > 0.8 * points


@pytest.mark.usefixtures("compiler")
def test_ctrl_c_at_any_line_of_a_step_leaves_the_callers_subnormals_and_blas_threads(configure):
    def settings():
        return np.float32(2.0**-126) / np.float32(4) > 0, [each["num_threads"] for each in threadpool_info()]

    def step():
        kernels.run_step(lambda: kernels.math.flushing(list))  # as the sampler nests them

    with de.Engine(configure()) as engine, threadpool_limits(2):
        kernels, expected = engine._core.placement.backends[0].kernels, settings()
        step()
        with interrupted_at(-1) as lines:
            step()
            total = next(lines)
        assert expected[0]
        for line in range(total):
            with pytest.raises(KeyboardInterrupt) as kept, interrupted_at(line):
                step()
            assert settings() == expected, kept.traceback[-2]
            (other := threading.Thread(target=step, daemon=True)).start()
            other.join(timeout=60)
            assert not other.is_alive(), f"the turn was never given up: {kept.traceback[-2]}"


def test_threads_share_batches_and_get_their_own_results(backend, configure):
    with de.Engine(configure(backend, *SAMPLED, "sampling.max_tokens=24")) as engine:
        work = [lambda seed=seed: engine.generate(PROMPTS, seed=seed) for seed in range(3)]
        work += [lambda: "".join(engine.stream("Hi")), lambda: engine.score(PROMPTS)]
        work += [lambda: engine.generate(["Hi"], top_logprobs=4)]
        together = threading.Barrier(len(work))
        with ThreadPoolExecutor(len(work)) as pool:
            got = list(pool.map(lambda call: (together.wait(), call())[1], work))
        assert got == [call() for call in work]


def test_streams_that_are_read_in_turn_share_their_steps(configure):
    with de.Engine(configure(*SAMPLED, "sampling.max_tokens=24")) as engine:
        for _ in zip(*(engine.stream(prompt) for prompt in PROMPTS), strict=False):
            pass
        assert engine._core.stats.decode_rows > 1.5 * engine._core.stats.decode_steps


def test_one_threads_interruption_does_not_end_anothers_call(configure):
    with de.Engine(configure(*SAMPLED, "sampling.max_tokens=40")) as engine, ThreadPoolExecutor(1) as other:
        expected, stream = engine.generate(PROMPTS[:1])[0].text, engine.stream(PROMPTS[0])
        start = other.submit(next, stream).result()
        with pytest.raises(KeyboardInterrupt), interrupted_at(3000):
            engine.generate(PROMPTS)
        assert start + other.submit("".join, stream).result() == expected


FORKING = """
    import multiprocessing, sys
    import doppler_engine as de

    def attempt(inherits):
        try:
            with engine if inherits else de.Engine(config) as own:
                return own.generate(["Hi"]) == expected
        except de.RunError as error:
            return str(error)

    config = de.load_config(None, sys.argv[1:])
    with de.Engine(config) as engine:
        expected = engine.generate(["Hi"])
        for inherits in (True, False):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                print(pool.apply(attempt, [inherits]))
        print(attempt(True))
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_works_on_the_cpu_and_is_told_to_spawn_for_the_gpu(backend, checkpoints):
    command = [sys.executable, "-c", textwrap.dedent(FORKING), *tiny.overrides(checkpoints("plain")), backend]
    *children, parent = subprocess.check_output(
        [*command, "sampling.max_tokens=4"], text=True, timeout=300
    ).splitlines()
    assert (len(children), parent) == (2, "True")
    assert all("start it with `spawn`" in said if backend == ON_GPU else said == "True" for said in children)
