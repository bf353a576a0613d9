"""task=bench: speed and memory, on the same path as generation, text included, with seeded random prompts."""

from collections.abc import Iterator

from doppler_engine.config.checks import Fields, no_probes_while_timing
from doppler_engine.config.root import GENERATING_SECTIONS, TaskSpec
from doppler_engine.errors import Fault
from doppler_engine.tasks.bench.config import BenchConfig


def _bench_fits(fields: Fields) -> Iterator[Fault]:
    prompt, generated = fields["task.prompt_tokens"], fields["sampling.max_tokens"]
    if generated < 2:
        yield Fault("sampling.max_tokens", "task=bench needs at least 2: the first token comes from the prefill")
    if prompt + generated > (length := fields["kv_cache.max_seq_len"]):
        yield Fault(
            "task.prompt_tokens", f"{prompt} plus sampling.max_tokens={generated} exceeds kv_cache.max_seq_len={length}"
        )
    sequences, batch = fields["task.sequences"], fields["scheduler.max_batch"]
    if batch != "auto" and sequences > batch:
        yield Fault("task.sequences", f"{sequences} sequences cannot run together with scheduler.max_batch={batch}")
    if fields["kv_cache.name"] == "contiguous" or fields["kv_cache.num_pages"] == "auto":
        return
    if sequences * -(-(prompt + generated) // fields["kv_cache.page_size"]) > (pages := fields["kv_cache.num_pages"]):
        yield Fault("task.sequences", f"{sequences} such sequences cannot run together in kv_cache.num_pages={pages}")


SPEC = TaskSpec(
    config=BenchConfig,
    schema="task.bench.json",
    sections=GENERATING_SECTIONS,
    task=f"{__name__}.task:BenchTask",
    checks=(_bench_fits, no_probes_while_timing),
)
