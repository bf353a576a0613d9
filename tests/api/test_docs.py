"""docs/python.md and docs/extending.md are true, and the docs' links lead somewhere."""

import doctest
import inspect
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from operator import attrgetter
from pathlib import Path

import pytest

import doppler_engine as de
from tests.support import tiny
from tests.support.serving import DOPPLER

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE, EXTENDING = ((DOCS / name).read_text(encoding="utf-8") for name in ("python.md", "extending.md"))


def test_every_export_is_described_with_its_signature():
    assert [name for name in de.__all__ if not re.search(rf"\b{name}\b", REFERENCE + EXTENDING)] == ["__version__"]
    signatures = dict(re.findall(r"^### `([\w.]+)(\(.*\))`$", REFERENCE, re.M))
    assert len(signatures) > 12
    for name, stated in signatures.items():
        found = inspect.signature(attrgetter(name)(de)).parameters.values()
        plain = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
        assert str(inspect.Signature(plain)) == stated


@pytest.mark.hub
def test_the_examples_print_what_they_show():
    examples = doctest.DocTestParser().get_doctest(REFERENCE, {}, "python.md", None, 0)
    outcome = doctest.DocTestRunner().run(examples)
    assert (outcome.failed, outcome.attempted > 20) == (0, True)


def install_the_example(site):
    """As a wheel, which needs no build backend and so no network."""
    files = dict(re.findall(r"```\w+\n(?:#|//|\{#) (\S+).*\n((?s:.*?))```", EXTENDING))
    project = tomllib.loads(files.pop("pyproject.toml"))["project"]
    name = f"{project['name'].replace('-', '_')}-{project['version']}"
    [(group, entries)] = project["entry-points"].items()
    about = {
        "METADATA": f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in entries.items()),
        "RECORD": "",
    }
    with zipfile.ZipFile(wheel := f"{name}-py3-none-any.whl", "w") as archive:
        for path, text in (files | {f"{name}.dist-info/{key}": text for key, text in about.items()}).items():
            archive.writestr(path, text)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-index", "--target", site, wheel], check=True)


@pytest.mark.thorough
def test_a_task_from_another_package_runs_sweeps_replays_and_is_reported(checkpoints, doppler):
    def command(*arguments):
        paths = os.pathsep.join([str(Path("site").absolute()), *sys.path])
        done = subprocess.run(
            [*DOPPLER, *arguments], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths}
        )
        return done.returncode, done.stdout + done.stderr

    install_the_example("site")
    sums = ["task=sums", *tiny.overrides(checkpoints("plain")), "sampling.max_tokens=4"]
    status, said = command("run", *sums, "output.dir=one")
    assert (status, "solved 0.0000" in said) == (0, True), said
    status, said = command("sweep", *sums, "task.below=10,100", "output.dir=s")
    assert (status, bool(re.search(r"job +status +task.below +solved", said))) == (0, True), said
    assert Path("s/0/results.jsonl").read_bytes() == Path("one/results.jsonl").read_bytes()
    assert "job 0: identical (8 samples)\njob 1: identical (8 samples)" in command("replay", "s")[1]
    assert "more than there are different sums" in command("check", "one/config.yaml", "task.below=2")[1]
    assert "With 8 questions, a difference must be" in command("compare", "s")[1]
    assert command("report", "s")[0] == command("report", "one")[0] == 0
    one, sweep = (Path(folder, "report.html").read_text(encoding="utf-8") for folder in ("one", "s"))
    assert ("<h2>Mistakes</h2>" in one, one.count("<li><code>"), "doppler-sums 1.0" in one) == (True, 8, True)
    assert 'title="The share of right answers."' in sweep
    assert "there is no task 'sums'" in doppler("replay", "one")[2]  # where the package is not installed


@pytest.mark.parametrize("page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=attrgetter("name"))
def test_every_link_has_its_file_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        content = (page.parent / name if name else page).read_bytes()
        headings = re.findall("^#+ (.*)", content.decode().lower(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w\- ]", "", each).replace(" ", "-") for each in headings], name
