"""Double quotes in overrides."""

import pytest

import doppler_engine as de
from doppler_engine.config.sweep import load_sweep
from doppler_engine.tasks.registry import TASKS


@pytest.mark.parametrize(
    ("spelling", "text"),
    [
        (r'"\n"', "\n"),
        (r'"a\tb \"c\" \\n \\"', 'a\tb "c" \\n \\'),
        (r'"\x41\u00e9\U0001F41D\ud83d\udc1d"', "Aé🐝🐝"),
        (r'"\${x}\n"', "${x}\n"),
        (r"'\n'", r"\n"),
        (r'"\d\n"', r"\d\n"),
    ],
)
def test_text_in_double_quotes_has_yamls_escapes(spelling, text, caplog):
    config = de.load_config(None, [f"sampling={{stop:[{spelling}]}}", f"task.prompts=[{spelling}]"])
    assert (config.sampling.stop, config.task.prompts) == ((text,), (text,))
    assert ("an escape that YAML lacks" in caplog.text) == (r"\d" in spelling)


def test_paths_and_patterns_keep_their_backslashes():
    overrides = ["task=structured", r'task.regex="\bno\b"', r'task.prompts="a\new.txt"', r'output.dir="a\test"']
    config = de.load_config(None, [*overrides, "task.schema=null"])
    assert config.task.regex == r"\bno\b"
    assert (config.task.prompts.endswith(r"a\new.txt"), config.output.dir.endswith(r"a\test")) == (True, True)


@pytest.mark.parametrize(
    "axes",
    [
        [r'sampling.stop=["\n"],["\t"]', r'task.prompts="a\new.txt"'],
        [r'sweep.paired={sampling.stop:[["\n"],["\t"]],task.prompts:["a\new.txt","b\new.txt"]}'],
    ],
)
def test_swept_values_are_read_alike(axes):
    configs = [config for _, config in load_sweep(TASKS, None, axes, ()).jobs]
    assert [config.sampling.stop for config in configs] == [("\n",), ("\t",)]
    assert all(config.task.prompts.endswith(r"\new.txt") for config in configs)
