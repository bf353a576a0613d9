import logging
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

import doppler_engine as de
from doppler_engine.cli import commands
from doppler_engine.cli.main import _parsers
from tests.support import tiny
from tests.support.processes import in_new_process


def test_help_and_version(doppler):
    assert doppler("--version")[:2] == (0, f"doppler-engine {de.__version__}\n")
    for arguments in (["--help"], ["run", "--help"], ["check", "-h"]):
        status, out, _ = doppler(*arguments)
        assert status == 0
        assert "--prompt" in out
    assert doppler()[0] == doppler("walk")[0] == doppler("run", "--promt", "x")[0] == 2


def test_run_streams_text_to_stdout_and_the_rest_to_stderr(doppler, experiment):
    prompt = "Hello, it's ${HOME} = [東京]"
    status, out, err = doppler("run", experiment, "--prompt", prompt, "output.dir=out")
    [result] = de.load("out").results
    assert (status, out, result.prompt) == (0, result.text + "\n", prompt)
    for words in (
        "device: ",
        "tokens/s",
        str(Path("out").absolute()),
        "backend.threads = ",
        "sampling.stop_token_ids = [257]",
    ):
        assert words in err


def test_several_samples_are_told_apart(doppler, experiment):
    _, out, _ = doppler("run", experiment, "--prompt", "a", "output.dir=out", "--prompt", "b")
    assert out == "".join(
        f"--- {number} of 2 ---\n{result.text}\n" for number, result in enumerate(de.load("out").results, 1)
    )


def test_bench_prints_its_figures(doppler, experiment):
    status, out, _ = doppler("run", experiment, "task=bench", "task.prompt_tokens=8", "task.warmup_seconds=0")
    assert status == 0
    assert all(words in out for words in ("prefill", "decode", "first token", "GB/s", "peak host memory"))
    assert out.startswith("prefill")


def test_check_prints_a_complete_config_and_touches_no_model(doppler):
    overrides = ["model.source=./absent", "sampling=creative", "seed=3"]
    status, out, err = doppler("check", *overrides)
    Path("saved.yaml").write_text(out)
    assert (status, err) == (0, "")
    assert de.load_config("saved.yaml") == de.load_config(None, overrides)


def test_check_reads_the_prompts_file(doppler):
    Path("p.jsonl").write_text('{"prompt": "a"}\n{"promt": "b"}')
    status, _, err = doppler("check", "task.prompts=p.jsonl")
    assert status == 2
    assert "line 2: promt" in err


def test_check_accepts_and_refuses_what_a_run_does(doppler):
    assert doppler("check", "experiment=temperature", "~sweep")[1].count("schema_version") == 1
    status, _, err = doppler("check", "task.match=exact")
    assert (status, "needs `expected`" in err) == (2, True)


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_refusal_exits_with_2(command, doppler):
    status, out, err = doppler(command, "sampling.temprature=1", "seed=x")
    assert (status, out) == (2, "")
    assert err.startswith("error: the config has 2 faults:\n")
    assert doppler(command, "absent.yaml")[::2] == (
        2,
        f"error: cannot read {Path('absent.yaml').absolute()}: No such file or directory\n",
    )
    assert list(Path.cwd().iterdir()) == []


def test_a_failed_run_exits_with_1(doppler, experiment, tmp_path):
    folder = tiny.write_checkpoint(
        tmp_path / "model", edit=lambda tensors: tensors["lm_head.weight"].fill(float("nan"))
    )
    status, _, err = doppler("run", experiment, f"model.source={folder}")
    assert status == 1
    assert "NaN" in err


def test_devices_lists_the_adapter_and_the_cpu(doppler, adapter):
    status, out, _ = doppler("devices")
    assert status == 0
    assert all(words in out for words in (adapter.name, "numpy", "backend=auto chooses"))


@pytest.mark.skipif(sys.platform != "linux", reason="drivers are hidden through Linux's loaders")
def test_without_any_driver_auto_runs_on_numpy(experiment):
    hidden = dict.fromkeys(
        ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"), "/nonexistent.json"
    )
    process = in_new_process("sys.exit(main())", "run", experiment, "backend=auto", **hidden)
    assert process.returncode == 0, process.stderr
    assert "backend = numpy (there is no WebGPU adapter)" in process.stderr


def test_imports_are_made_only_when_needed(experiment):
    report = "main(); print(sorted({'numpy', 'torch', 'wgpu'} & sys.modules.keys()))"
    assert in_new_process(report, "check").stdout.splitlines()[-1] == "[]"
    assert in_new_process(report, "run", experiment).stdout.splitlines()[-1] == "['numpy']"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_gets_a_message():
    process = in_new_process("sys.stdout = open('/dev/full', 'w'); sys.exit(main())", "check")
    assert (process.returncode, process.stderr) == (1, "error: [Errno 28] No space left on device\n")


def test_a_warning_is_said_once_and_an_error_each_time(doppler, monkeypatch):
    log = logging.getLogger("doppler_engine.server")
    monkeypatch.setattr(
        "doppler_engine.cli.devices.run_devices", lambda options: [say("a") for say in (log.warning, log.error) * 2]
    )
    assert doppler("devices")[2] == "warning: a\nerror: a\nerror: a\n"


def test_an_error_of_another_file_leaves_stdout_alone(doppler, monkeypatch):
    monkeypatch.setattr(
        "doppler_engine.cli.devices.run_devices", lambda options: print("so far") or Path("absent").read_bytes()
    )
    assert doppler("devices")[:2] == (1, "so far\n")


@pytest.mark.thorough
def test_sigterm_leaves_a_receipt(experiment):
    kill = "import os, doppler_engine.cli.run_display as d; d.RunDisplay.text = lambda *_: os.kill(os.getpid(), 15)"
    process = in_new_process(f"{kill}; sys.exit(main())", "run", experiment, "output.dir=out")
    assert process.returncode == 130
    assert '"status": "interrupted"' in Path("out/receipt.json").read_text()


def test_each_command_that_is_parsed_has_a_function():
    assert commands.COMMANDS.keys() == _parsers()[1].keys()
    assert all(callable(resolve_name(place)) for place in commands.COMMANDS.values())
