"""The dependencies in pyproject.toml resolve where users need them. Nothing is installed."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
PROJECT = Path(__file__).parents[2] / "pyproject.toml"
NEIGHBOURS = ("vllm", "transformers", "lm-eval")


def resolved(*arguments, platform, python):
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--system-certs", "--no-python-downloads"]
    target = ["--no-header", "--no-annotate", f"--python-platform={platform}", f"--python-version={python}"]
    process = subprocess.run([*command, *target, *arguments], capture_output=True, encoding="utf-8", check=False)
    assert process.returncode == 0, process.stderr
    return dict(line.split("==") for line in process.stdout.splitlines())


@pytest.mark.parametrize("python", ["3.11", "3.13"])
@pytest.mark.parametrize(
    "platform", ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"]
)
def test_all_but_antlr4_have_wheels(platform, python):
    wheels = ["--only-binary=:all:", "--no-binary=antlr4-python3-runtime"]
    assert "llguidance" in resolved(PROJECT, "--all-extras", *wheels, platform=platform, python=python)


def test_they_go_beside_the_newest_vllm_transformers_and_harness():
    target = {"platform": "x86_64-manylinux_2_34", "python": "3.12"}
    Path("neighbours.in").write_text("\n".join(NEIGHBOURS))
    alone = resolved("neighbours.in", **target)
    # Unpinned, the resolver would go back to releases of theirs from before they had such limits.
    Path("neighbours.in").write_text("\n".join(f"{name}=={alone[name]}" for name in NEIGHBOURS))
    assert {*NEIGHBOURS, "fastapi", "optuna"} <= resolved(PROJECT, "--all-extras", "neighbours.in", **target).keys()
