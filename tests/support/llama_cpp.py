"""llama.cpp's own tools. LLAMA_CPP_BIN names the folder of its programs, and LLAMA_CPP_SOURCE its source tree."""

import multiprocessing
import subprocess

from tests.support.artifacts import folder_from


def source():
    return folder_from("LLAMA_CPP_SOURCE")


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]


def convert(folder, path, dtype):
    """In a process of its own, as it brings its own `gguf`. Forking spares each the import of PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch", "transformers.modeling_utils", "transformers.models.auto.tokenization_auto"]
    )
    argv = list(map(str, (source() / "convert_hf_to_gguf.py", folder, "--outtype", dtype, "--outfile", path)))
    code = f"import runpy, sys; sys.argv = {argv}; sys.path.insert(0, {str(source())!r}); "
    process = context.Process(target=exec, args=(code + "runpy.run_path(sys.argv[0], run_name='__main__')", {}))
    process.start()
    process.join()
    assert process.exitcode == 0
    return path


def quantize(path, kind):
    _run(folder_from("LLAMA_CPP_BIN") / "llama-quantize", path, quantized := path.with_stem(kind), kind)
    return quantized


def split(path, tensors):
    _run(
        folder_from("LLAMA_CPP_BIN") / "llama-gguf-split", "--split-max-tensors", tensors, path, path.with_name("part")
    )
    return min(path.parent.glob("part-*.gguf"))
