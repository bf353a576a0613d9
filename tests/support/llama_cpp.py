"""llama.cpp's own tools. LLAMA_CPP_BIN names the folder of its programs, and LLAMA_CPP_SOURCE its source tree."""

import subprocess
import sys

from tests.support.artifacts import folder_from


def source():
    return folder_from("LLAMA_CPP_SOURCE")


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]


def convert(folder, path, dtype):
    _run(sys.executable, source() / "convert_hf_to_gguf.py", folder, "--outtype", dtype, "--outfile", path)
    return path


def quantize(path, kind):
    _run(folder_from("LLAMA_CPP_BIN") / "llama-quantize", path, quantized := path.with_stem(kind), kind)
    return quantized


def split(path, tensors):
    _run(
        folder_from("LLAMA_CPP_BIN") / "llama-gguf-split", "--split-max-tensors", tensors, path, path.with_name("part")
    )
    return min(path.parent.glob("part-*.gguf"))
