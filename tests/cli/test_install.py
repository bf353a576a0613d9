"""The package as users install it, run outside the checkout."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.install, pytest.mark.hub]
ROOT = Path(__file__).parents[2]


def call(*command):
    process = subprocess.run([str(part) for part in command], capture_output=True, encoding="utf-8", check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_stock_config_runs_from_an_install(source, adapter, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    # The newest of everything, so also the line of `tokenizers` that cannot share an environment with Transformers.
    wanted = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    call(programs / "pip", "install", "--no-compile", wanted)

    assert "Paris" in call(programs / "doppler", "run", "sampling.max_tokens=8", "output.dir=out").stdout
    assert json.loads(Path("out/receipt.json").read_text())["status"] == "complete"
    smallest = ["task.prompt_tokens=2", "sampling.max_tokens=2", "task.repeats=1", "task.warmup_seconds=0"]
    assert (
        "decode"
        in call(programs / "doppler", "run", "backend=wgpu", "task=bench", "model.source=random:135m", *smallest).stdout
    )
