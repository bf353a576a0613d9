"""`doppler diff`"""

from dataclasses import dataclass

from doppler_engine.experiments import compare
from doppler_engine.experiments.folder import StoredRun


@dataclass(frozen=True)
class Diff:
    sections: dict[str, list[str]]
    is_same: bool


def diff_runs(old: StoredRun, new: StoredRun) -> Diff:
    """Two runs are the same if their configs, files and results are. Speeds and devices are shown, but do not count."""
    agreement = compare.compare_results(old.results(), new.results(), None)
    edited = [f"{run.path / name} was edited after its run" for run in (old, new) for name in run.edited_files()]
    same_probes = old.probes == new.probes
    probes_differ = same_probes and old.receipt["probes_sha256"] != new.receipt["probes_sha256"]
    sections = {
        "config": compare.config_changes(old.config, new.config),
        "files": edited + compare.file_changes(old.receipt, new.receipt),
        "device and versions": compare.surroundings_changes(old.receipt, new.receipt),
        "metrics": compare.tree_changes(_rounded(old), _rounded(new)),
        "results": [str(agreement)] * bool(agreement.differing) + [compare.OTHER_PROBE_VALUES] * probes_differ,
    }
    return Diff(sections, not any(sections[name] for name in ("config", "files", "results")))


def _rounded(run: StoredRun) -> dict[str, object]:
    scalars = run.scalar_metrics
    return {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in scalars.items()}
