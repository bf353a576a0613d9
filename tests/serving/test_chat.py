"""doppler chat"""

import io
import json
import os
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.engine.core import EngineCore
from tests.support.conversations import template, thinking
from tests.support.serving import DOPPLER

LETTERS = "sampling.logit_bias={97:50,98:50,99:50}"


@pytest.fixture
def chat(doppler, experiment, monkeypatch):
    def chat(lines, *overrides):
        piped = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        return doppler("chat", experiment, LETTERS, *overrides)

    return chat


def saved(name):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


def test_turns_reuse_the_earlier_ones_and_a_run_of_the_saved_file_gives_the_same_answers(chat, doppler, experiment):
    lines = [
        "/system Be brief.",
        "Hello",
        "Never mind",
        "/undo",
        "",
        "//and 東京?",
        "/save talk.jsonl",
        "/exit",
        "Unheard",
    ]
    status, out, error = chat(lines, "sampling.temperature=1")
    first, _, second = out.splitlines()
    assert status == 0
    assert [message["content"] for message in saved("talk.jsonl")[1]["messages"]] == [
        "Be brief.",
        "Hello",
        first,
        "/and 東京?",
    ]
    counts = [tuple(map(int, pair)) for pair in re.findall(r"(\d+) of the prompt's (\d+) were cached", error)]
    assert counts[0][0] == 0
    assert counts[1][0] == counts[0][1] // 16 * 16 > 0
    assert (
        doppler("run", experiment, LETTERS, "sampling.temperature=1", "task.prompts=talk.jsonl", "output.dir=out")[0]
        == 0
    )
    assert [result.text for result in de.load("out").results] == [first, second]


def test_ctrl_c_in_the_middle_of_a_step_stops_only_the_answer(chat, monkeypatch):
    steps, settle = [], EngineCore._settle

    def interrupted(*arguments):
        steps.append(None)
        if len(steps) == 4:
            signal.raise_signal(signal.SIGINT)
        settle(*arguments)

    monkeypatch.setattr(EngineCore, "_settle", interrupted)
    status, out, error = chat(["Hello", "Go on", "/save talk.jsonl"])
    assert (status, [len(answer) for answer in out.splitlines()]) == (0, [4, 12])
    assert "[stopped; 4 tokens" in error
    assert "[cut off by sampling.max_tokens; 12 tokens" in error
    assert [record["metadata"]["interrupted"] for record in saved("talk.jsonl")] == [True, False]


def test_a_mistake_does_not_end_the_chat(chat):
    Path("mine.jsonl").write_text("kept")
    mistakes = ["a" * 300, "\udcff", "/sav x", "/save x.txt", "/save mine.jsonl", "/save absent/x.jsonl", "/undo 2"]
    status, out, error = chat(["Hello", *mistakes, "/clear", "/save x.jsonl", "Hello"])
    first, second = out.splitlines()
    assert (status, first, Path("mine.jsonl").read_text()) == (1, second, "kept")
    causes = [
        "max_seq_len=256",
        "not valid Unicode",
        "did you mean /save?",
        ".jsonl file",
        "exists",
        "cannot write",
        "takes nothing",
        "no turn",
    ]
    for cause, line in zip(causes, re.findall("error: .*", error), strict=True):
        assert cause in line


def test_a_terminal_has_line_editing_and_history(experiment):
    ours, theirs = os.openpty()

    def press(keys, until):
        os.write(ours, keys)
        shown = b""
        while not re.search(until, shown, re.DOTALL):
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)

    command, environment = (
        [*DOPPLER, "chat", experiment, LETTERS],
        os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
    )
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            press(b"", rb"/help.*>")
            press(b"dropped\x03", rb"dropped.*\n.*>")
            press(b"elo\x1b[Dl\x01H\r", rb"cached\].*>")  # left, and to the line's start
            press(b"\x1b[A\x1b\ragain\r", rb"cached\].*>")  # up, and a new line
            press(b"/save talk.jsonl\r", rb"saved /.*>")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert [record["messages"][-1]["content"] for record in saved("talk.jsonl")] == ["Hello", "Hello\nagain"]


def test_reasoning_goes_to_stderr_and_back_to_the_template_as_such(chat):
    """Like gpt-oss's, this template refuses channels in a message's content."""
    body = "raise_exception('raw') if '<|channel|>' in m.content else m.content"
    changes = *thinking(), "sampling.max_tokens=57"
    Path("thinking.jinja").write_text(template(body, opening="<|channel|>analysis<|message|>"))
    status, out, error = chat(["Hi", "More", "/save turns.jsonl"], *changes)
    assert (status, out, error.count("aaa\n\n")) == (0, "aa\naa\n", 2)
    second = json.loads(Path("turns.jsonl").read_text().splitlines()[1])
    assert second["messages"][1] == {"role": "assistant", "content": "aa", "reasoning_content": "aaa"}
