"""Joining a job's shards into the run folder that the unsplit job would have left."""

import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from doppler_engine.artifacts import probe_tensors
from doppler_engine.config.load import config_sha256, config_yaml
from doppler_engine.config.root import Config
from doppler_engine.config.sections import OutputConfig, ShardConfig
from doppler_engine.engine.probes.observer import expert_metrics
from doppler_engine.engine.stats import acceptance
from doppler_engine.errors import RunError
from doppler_engine.experiments import store
from doppler_engine.experiments.diff import surroundings_changes
from doppler_engine.experiments.receipt import file_changes
from doppler_engine.loading.gating import compression_of
from doppler_engine.storage import version_of, write_bytes, write_json, write_text, writing
from doppler_engine.tasks.task import task_class

_TOTALS = (
    "samples",
    "prompt_tokens",
    "cached_prompt_tokens",
    "generated_tokens",
    "drafted_tokens",
    "accepted_tokens",
    "parkings",
    "resumed_samples",
    "load_seconds",
)
_PEAKS = ("weight_bytes", "cache_bytes", "peak_device_bytes", "peak_host_bytes")
_SPEEDS = (
    "prefill_tokens_per_second",
    "decode_tokens_per_second",
    "decode_gb_per_second",
    "time_to_first_token_seconds",
)


def with_shard(config: Config[Any], shard: ShardConfig | None) -> Config[Any]:
    task: Any = config.task
    return replace(config, task=replace(task, shard=shard))


def merge(requested: Config[Any], shards: list[store.StoredRun], draft: Path, target: Path) -> None:
    """The folder is built as `draft` and then renamed, so it appears whole or not at all."""
    first = shards[0]
    for shard in shards[1:]:
        changes = file_changes(first.receipt["files"], shard.receipt["files"])
        changes += surroundings_changes(first.receipt, shard.receipt)
        if len({compression_of(cache) for cache in (shard.config.kv_cache, first.config.kv_cache) if cache}) > 1:
            changes.append("their measured kv_cache.tiering.gating.alu_bw_ratio decided differently")
        # Nodes of one cluster often differ in their operating system's build, which changes no result.
        if changes := [change for change in changes if not change.startswith("device.platform")]:
            raise RunError(
                f"{first.path} and {shard.path} cannot be merged: {'; '.join(changes)}; delete the odd one and resume"
            )
    config = replace(with_shard(first.config, None), output=OutputConfig(str(target)))
    with writing(draft):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        _join_files([shard.path for shard in shards], draft)
        write_text(draft / store.CONFIG, config_yaml(config))
        write_json(draft / store.METRICS, _metrics([shard.metrics for shard in shards], config, draft / store.RESULTS))
        digests = {"config_sha256": config_sha256(config), "requested_sha256": config_sha256(requested)}
        write_json(draft / store.RECEIPT, store.completed(first.receipt | digests, draft))
        draft.rename(target)


def _join_files(shards: list[Path], draft: Path) -> None:
    """A trace stays with its shard, whose clock is its own."""
    for name in (store.RESULTS, store.PROBE_RECORDS):
        for path in (shard / name for shard in shards if (shard / name).is_file()):
            with path.open("rb") as part, (draft / name).open("ab") as joined:
                shutil.copyfileobj(part, joined)
    means, has_means = probe_tensors.ProbeMeans(), any((each / probe_tensors.PROBE_MEANS).is_file() for each in shards)
    for number, path in enumerate(path for shard in shards for path in probe_tensors.probe_tensor_files(shard)):
        (draft / probe_tensors.PROBE_TENSORS).mkdir(exist_ok=True)
        shutil.copyfile(path, probe_tensors.probe_tensor_file(draft, number))
        if has_means:
            means.add(probe_tensors.read_probe_file(path))
    if content := means.encoded():
        write_bytes(draft / probe_tensors.PROBE_MEANS, content)


def _metrics(parts: list[dict[str, Any]], config: Config[Any], results: Path) -> dict[str, Any]:
    """Speeds are the shards' mean."""
    task, shared = task_class(config), parts[0].keys()
    measured = {name: [part[name] for part in parts if part[name] is not None] for name in shared}
    totals = {name: sum(measured[name]) for name in _TOTALS if name in shared}
    return {
        "format_version": version_of("metrics"),
        **task.quality(store.read_results(results, task.row_class(config.task))),
        **totals,
        **acceptance(totals),
        **{name: fmean(measured[name]) if measured[name] else None for name in _SPEEDS if name in shared},
        **{name: max(measured[name], default=None) for name in _PEAKS if name in shared},
        **expert_metrics(_expert_counts(parts)),
        **{name: all(measured[name]) for name in ("weights_reused",) if name in shared},
    }


def _expert_counts(parts: list[dict[str, Any]]) -> list[tuple[int, list[int]]]:
    layers = zip(*(part.get("experts", ()) for part in parts), strict=True)
    return [
        (alike[0]["layer"], list(map(sum, zip(*(each["counts"] for each in alike), strict=True)))) for alike in layers
    ]
