"""Decode with a steering vector in the middle layer, beside plain decode. The arguments are overrides of task=bench.

python -m tests.benchmarks.steering model.source=random:1b backend=cuda task.sequences=1
"""

import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

import doppler_engine as de
from doppler_engine.experiments.run import Watcher, run_anew
from doppler_engine.loading.model_cache import ModelCache
from tests.support import tiny
from tests.support.interventions import entry, intervening, write_vectors

TURNS = 3


def main():
    bench, speeds = ["task=bench", *sys.argv[1:]], {"plain": [], "steered": []}
    spec = tiny.resolved(de.load_config(None, bench)).spec
    with tempfile.TemporaryDirectory() as scratch, closing(ModelCache()) as models:
        vector = write_vectors(Path(scratch, "vector.safetensors"), v=tiny.uniform(0, spec.hidden))
        steer = intervening(entry("add", layers=[len(spec.layers) // 2], source=vector, scale=0.1))
        for turn in range(TURNS):
            for name, changes in (("plain", []), ("steered", [steer])):
                config = de.load_config(None, [*bench, *changes, f"output.dir={scratch}/{name}{turn}"])
                speeds[name].append(run_anew(config, Watcher(), models).metrics["decode_tokens_per_second"])
    plain, steered = map(median, speeds.values())
    print(f"decode: {plain:,.1f} tokens/s plain, and {steered:,.1f} steered, which is {steered / plain:.1%}")


if __name__ == "__main__":
    main()
