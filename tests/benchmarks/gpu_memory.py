"""Peak memory of task=bench as NVIDIA's driver sees it, on a GPU that nothing else is using.

python -m tests.benchmarks.gpu_memory model.source=random:8b
"""

import subprocess
import sys
import tempfile

import doppler_engine as de

QUERY = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
MIB = 2**20


def main(overrides):
    idle = int(subprocess.check_output(QUERY))
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen([*QUERY, "-lms", "100"], stdout=subprocess.PIPE) as smi,
    ):
        try:
            config = de.load_config(None, ["task=bench", "backend=wgpu", *overrides, f"output.dir='{scratch}/run'"])
            metrics = de.run(config).metrics
        finally:
            smi.terminate()
        peak = max(map(int, smi.stdout.read().split())) - idle
    weights, cache = metrics["weight_bytes"] / MIB, metrics["cache_bytes"] / MIB
    figures = {
        "weights": weights,
        "cache": cache,
        "our buffers": metrics["peak_device_bytes"] / MIB,
        "driver's peak": peak,
        "budget (1.1 x weights + cache + 512)": 1.1 * weights + cache + 512,
        "host peak": metrics["peak_host_bytes"] / MIB,
    }
    for name, mebibytes in figures.items():
        print(f"{name:<40}{mebibytes:>10,.0f} MiB")
    print(
        "at {prefill_tokens_per_second:,.0f} prefill and {decode_tokens_per_second:,.0f} decode tokens/s".format(
            **metrics
        )
    )


if __name__ == "__main__":
    main(sys.argv[1:])
