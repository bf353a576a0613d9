"""task=bench on the CPU beside llama.cpp, on the same GGUF files of random weights, in one run.

    python -m tests.benchmarks.against_llama_cpp path/to/llama-bench

Build that with `cmake -B build -DGGML_NATIVE=ON && cmake --build build -t llama-bench`: a generic build is far slower.
A prompt of 256 tokens is followed by 32. `q4_k` is llama.cpp's Q4_K_M, which has a third of its weights in Q6_K.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import gguf
import numpy as np

import doppler_engine as de
from doppler_engine.bundled import CONF
from doppler_engine.config.yaml_io import read_yaml
from tests.kernels.cases import matrix
from tests.support import gguf_files

PROMPT, TOKENS = 256, 32
SHAPE = read_yaml(CONF / "shapes" / "1b.yaml")


def tensors(format):
    """The name, rows, columns and format of each matrix."""
    hidden, ffn, layers = SHAPE["hidden_size"], SHAPE["intermediate_size"], SHAPE["num_hidden_layers"]
    kv, finer = hidden * SHAPE["num_key_value_heads"] // SHAPE["num_attention_heads"], format.replace("q4_k", "q6_k")
    yield "token_embd", SHAPE["vocab_size"], hidden, finer
    for layer in range(layers):
        mixed = finer if layer % 2 else format
        for name, *rest in [
            *((f"attn_{name}", hidden, hidden, format) for name in ("q", "output")),
            *((f"ffn_{name}", ffn, hidden, format) for name in ("gate", "up")),
            ("attn_k", kv, hidden, format),
            ("attn_v", kv, hidden, mixed),
            ("ffn_down", hidden, ffn, mixed),
        ]:
            yield f"blk.{layer}.{name}", *rest


def write_model(path, format):
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    for key, value in gguf_files.metadata(SHAPE).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    norms = (f"blk.{layer}.{name}" for layer in range(SHAPE["num_hidden_layers"]) for name in ("attn", "ffn"))
    for name in ("output", *norms):
        writer.add_tensor(f"{name}_norm.weight", np.ones(SHAPE["hidden_size"], np.float32))
    for seed, (name, rows, columns, own) in enumerate(tensors(format)):
        stored = np.tile(matrix(seed, 64, columns, own, 0.02).values.view(np.uint8), (rows // 64, 1))
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=gguf.GGMLQuantizationType[own.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ours(path, arithmetic, options):
    """Decode and prefill in tokens per second, and the peak in MiB. It runs in a process of its own."""
    if options.cpu_seconds:
        time.perf_counter = time.process_time
    task = ["task=bench", f"task.prompt_tokens={PROMPT}", f"task.repeats={options.repeats}", "task.warmup_seconds=0.1"]
    model = [f"model.source='{path}'", "model.revision=null", f"arithmetic={arithmetic}"]
    with tempfile.TemporaryDirectory() as scratch:
        rest = [
            f"sampling.max_tokens={TOKENS + 1}",
            f"backend.threads={options.threads}",
            f"output.dir='{scratch}/run'",
        ]
        metrics = de.run(de.load_config(None, [*task, *model, "backend=numpy", *rest])).metrics
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return metrics["decode_tokens_per_second"], metrics["prefill_tokens_per_second"], peak


def theirs(path, options):
    def bench(repeats, prompt, tokens, depth):
        sizes = {"-m": path, "-t": options.threads, "-r": repeats, "-p": prompt, "-n": tokens, "-d": depth}
        command, before = [options.llama_bench, "-o", "json"], sum(os.times()[2:4])
        done = subprocess.run(
            [*command, *(str(x) for each in sizes.items() for x in each)], capture_output=True, check=True
        )
        return median(json.loads(done.stdout)[0]["samples_ts"]), sum(os.times()[2:4]) - before

    def rate(prompt, tokens, depth):
        if not options.cpu_seconds:
            return bench(options.repeats, prompt, tokens, depth)[0]
        once, more = (bench(1 + extra, prompt, tokens, 0)[1] for extra in (0, options.repeats))
        return options.repeats * (prompt + tokens) / (more - once)

    return rate(0, TOKENS, PROMPT), rate(PROMPT, 0, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bench")
    parser.add_argument("--formats", nargs="+", default=["bf16", "q8_0", "q4_k"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5, help="the engines take turns, as a machine's speed drifts")
    parser.add_argument("--repeats", type=int, default=1, help="in each round")
    parser.add_argument("--cpu-seconds", action="store_true", help="for a busy machine, with --threads 1")
    options = parser.parse_args()
    print("| Weights | Arithmetic | Decode | llama.cpp | Ratio | Prefill | llama.cpp | Ratio | Peak, MiB | File, MiB |")
    for format in options.formats:
        with tempfile.TemporaryDirectory() as scratch:
            write_model(path := Path(scratch, "model.gguf"), format)
            peers, rounds = [], {arithmetic: [] for arithmetic in ["float32", "int8"][: 1 + (format != "bf16")]}
            for _ in range(options.rounds):
                peers.append(theirs(path, options))
                for arithmetic, figures in rounds.items():
                    with multiprocessing.get_context("spawn").Pool(1) as process:
                        figures.append(process.apply(ours, (path, arithmetic, options)))
            for arithmetic, figures in rounds.items():
                (*rates, peak), peer = np.median(figures, axis=0), np.median(peers, axis=0)
                cells = [f"{own:.1f} | {other:.1f} | {own / other:.2f}" for own, other in zip(rates, peer, strict=True)]
                sizes = f"{peak:,.0f} | {path.stat().st_size / 2**20:,.0f}"
                print("|", " | ".join([format, arithmetic, *cells, sizes]), "|", flush=True)


if __name__ == "__main__":
    main()
