"""Sweeps for the report's tests: real folders, and rows with nothing behind them."""

import json

import doppler_engine as de

HOSTILE = "</script></title></pre>\"'><script>window.ran=1</script><img src=missing.png onerror=window.ran=1>&amp;"


def row(job, status="complete", error=None, **fields):
    return {"job": job, "status": status, "error": error, **fields}


def run_job(configure, folder, job, settings, *overrides):
    """Runs one job of the sweep in `folder`, and returns its row."""
    swept = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    metrics = de.run(configure(*overrides, *swept, f"output.dir={folder}/{job}")).metrics
    scalars = {name: value for name, value in metrics.items() if name not in ("format_version", "repeats")}
    return row(job, **settings, **scalars)
