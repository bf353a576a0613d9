"""task=tune: find the quickest kernels for this device and model."""

from collections.abc import Iterator

from doppler_engine.config.checks import Fields, no_probes_while_timing
from doppler_engine.config.root import GENERATING_SECTIONS, TaskSpec
from doppler_engine.errors import Fault
from doppler_engine.tasks.tune.config import TuneConfig


def _tuning_fits(fields: Fields) -> Iterator[Fault]:
    length, generated = fields["task.context"] + fields["sampling.max_tokens"], fields["sampling.max_tokens"]
    for key, most, limit in (
        ("task.prompt_tokens", max(fields["task.prompt_tokens"]), "scheduler.prefill_chunk"),
        ("task.prompt_tokens", max(fields["task.prompt_tokens"]) + 1, "kv_cache.max_seq_len"),
        ("task.sequences", max(fields["task.sequences"]), "scheduler.max_batch"),
        ("task.context", length, "kv_cache.max_seq_len"),
    ):
        if fields[limit] != "auto" and most > fields[limit]:
            yield Fault(key, f"needs {limit} to be at least {most}")
    if generated < 2:
        yield Fault("sampling.max_tokens", "task=tune needs at least 2: the first token comes from the prefill")
    if fields["diagnostics.trace"] is None:
        yield Fault("diagnostics.trace", "task=tune reads its times from the trace; use diagnostics=trace")
    if bool(fields["task.wgsl.row_lanes"]) != bool(fields["task.wgsl.row_product"]):
        yield Fault("task.wgsl.row_lanes", "is tried with task.wgsl.row_product, so both must be empty, or neither")


SPEC = TaskSpec(
    config=TuneConfig,
    schema="task.tune.json",
    sections=GENERATING_SECTIONS,
    task=f"{__name__}.task:TuneTask",
    checks=(_tuning_fits, no_probes_while_timing),
)
