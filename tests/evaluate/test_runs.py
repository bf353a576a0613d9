"""Whole runs on a tiny checkpoint: rows, figures, resume, shards, replay and rescore."""

import json
import math
import re
import shutil
from collections import Counter
from dataclasses import replace
from datetime import date
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import doppler_engine as de
from doppler_engine.config.load import config_yaml
from doppler_engine.config.schema import find_faults
from doppler_engine.loading.model_cache import ModelCache
from doppler_engine.tasks.evaluate.graders import grader_named
from doppler_engine.tasks.evaluate.questions import QuestionSet
from doppler_engine.tasks.evaluate.rows import AnswerKey, graded_choice, graded_sample
from tests.support import tiny, tools

# The model then writes only the digits 1 to 3, and x.
DIGITS = ["sampling.logit_bias={49:60,50:60,51:60,120:60}", "sampling.temperature=3", "sampling.max_tokens=2"]
SAMPLED = {"samples": 4, "extract": r"\d", "grader": "number", "by": "kind"}
CHOICES = {"choices": [" 1", " 22", " é", " four"], "target": "{{ a % 4 }}", "by": "kind"}


def results_of(folder):
    return Path(folder, "results.jsonl").read_bytes()


@pytest.fixture
def no_weights(monkeypatch):
    return lambda: monkeypatch.setattr(ModelCache, "backend", lambda *_: pytest.fail("weights were loaded"))


def test_the_figures_follow_from_the_rows(evaluation):
    run = de.run(evaluation(*DIGITS, **SAMPLED))
    by_question = [run.results[start : start + 4] for start in range(0, 24, 4)]
    for row in run.results:
        assert row.answer == (row.text.replace("x", "")[-1:] or None)
        assert (row.target, row.correct) == (row.id + 1, row.answer == str(row.id + 1))
    right = [sum(row.correct for row in rows) for rows in by_question]
    votes = [Counter(row.answer for row in rows if row.answer).most_common(1) for rows in by_question]
    assert 0 < sum(right) < 12
    expected = {
        "questions": 6,
        "accuracy": sum(right) / 24,
        "pass_at_2": sum(1 - (4 - n) * (3 - n) / 12 for n in right) / 6,
        "pass_at_4": sum(map(bool, right)) / 6,
        "majority_at_4": sum(vote[0][0] == str(number + 1) for number, vote in enumerate(votes) if vote) / 6,
        "no_answer_rate": sum(row.text == "xx" for row in run.results) / 24,
        "cut_off_rate": 1,
    }
    assert {name: run.metrics[name] for name in expected} == pytest.approx(expected)
    groups = [(group["group"], group["questions"], group["accuracy"]) for group in run.metrics["groups"]]
    assert groups == [
        ("even", 3, pytest.approx(sum(right[::2]) / 12)),
        ("odd", 3, pytest.approx(sum(right[1::2]) / 12)),
    ]
    assert find_faults(run.metrics, "metrics.json") == []
    assert 'id="groups"' in de.report(run).read_text()


def test_choices_have_the_totals_of_task_score(evaluation, checkpoints):
    run = de.run(evaluation("kv_cache.dtype=f32", **CHOICES))
    records = [{"context": row.prompt, "choices": row.choices, "answer": row.target} for row in run.results]
    scored = de.run(tiny.score_config(checkpoints("plain"), tiny.write_records(records)))
    assert [total for row in run.results for total in row.choice_logprobs] == [row.logprob for row in scored.results]
    assert run.metrics["accuracy"] == scored.metrics["accuracy"]
    assert 'id="choices"' in de.report(run).read_text()


def test_lengths_leave_out_one_leading_space():
    row = graded_choice(0, "", [" a", " éé", "  bc"], [-2.0, -5.0, -5.7], AnswerKey(2, None, None))
    assert row.accuracies() == {"accuracy": False, "accuracy_per_character": True, "accuracy_per_byte": False}
    assert replace(row, target=1).accuracies()["accuracy_per_byte"]


def test_each_choice_can_have_its_own_prompt_and_a_prompt_can_be_empty(evaluation, checkpoints):
    config = evaluation("kv_cache.dtype=f32", rows=[{"q": "Hi", "a": 0}], prompt=["{{ q }}", ""], choices=" you")
    [row] = de.run(config).results
    with de.Engine(tiny.score_config(checkpoints("plain"))) as engine:
        scores = engine.score([{"context": context, "continuation": " you"} for context in ("Hi", "")])
    assert (row.prompt, row.choice_logprobs) == (["Hi", ""], [score.logprob for score in scores])


def test_a_long_prompt_is_refused_or_cut_from_the_left(evaluation):
    def run(text, **task):
        config = evaluation("kv_cache.max_seq_len=16", rows=[{"q": text, "a": 0}], prompt="{{ q }}", **task)
        return de.run(config).results[0]

    alphabet, choices = "abcdefghijklmnopqrstuvwxyz", {"choices": ["1", "234"]}
    with pytest.raises(de.InputError, match=r"line 1: the question has 30 tokens.*task\.truncate=true"):
        run(alphabet, **choices)
    assert run(alphabet, truncate=True, **choices).choice_logprobs == run(alphabet[-12:], **choices).choice_logprobs
    assert run(alphabet, truncate=True).prompt_token_ids == [tiny.BOS, *alphabet[-11:].encode()]


def test_only_the_answer_is_graded_and_not_the_reasoning(evaluation, configure):
    [sample] = tiny.generate(configure(), ["Hi"])
    thought = replace(sample, text="<think>7</think>It is 3 or 4", reasoning="7", answer="It is 3 or 4")
    task, key = evaluation(extract=r"(\d) or|(\d)$").task, AnswerKey(3, None, None)
    rows = [graded_sample(replace(task, occurrence=which), thought, key) for which in ("first", "last")]
    assert [(row.answer, row.correct) for row in rows] == [("3", True), ("4", False)]


def test_calls_are_graded_against_the_expected_ones(evaluation, configure):
    [sample] = tiny.generate(configure(), ["Hi"])
    call = {"name": "add", "arguments": {"n": 1}}
    called = replace(sample, tool_calls=[{"id": "x", "type": "function", "function": call}])
    task = evaluation(grader="tool_calls", tools="{{ tools }}", chat=True).task
    cases = [(called, [call]), (called, []), (sample, []), (replace(sample, tool_call_error="cut off"), [])]
    rows = [graded_sample(task, each, AnswerKey(target, None, None)) for each, target in cases]
    assert [(row.correct, row.answer is None) for row in rows] == [(1, 0), (0, 0), (1, 0), (0, 1)]


@pytest.mark.thorough
@pytest.mark.parametrize("task", [SAMPLED, CHOICES], ids=["generated", "choices"])
def test_resume_shards_and_replay_give_the_same_rows(task, evaluation, doppler):
    sampling, fewshot = DIGITS * ("choices" not in task), {"count": 2, "per_question": True}
    config = evaluation(*sampling, "output.dir=whole", data={"shuffle": True}, fewshot=fewshot, **task)
    whole = de.run(config)
    assert de.replay(whole)
    assert de.replay(whole, sample=3)
    seen = []

    def interrupt(row):
        seen.append(row)
        if len(seen) == 5:
            raise KeyboardInterrupt

    Path("e.yaml").write_text(config_yaml(config))
    with pytest.raises(KeyboardInterrupt):
        de.run(de.load_config("e.yaml", ["output.dir=broken"]), on_result=interrupt)
    assert de.resume("broken").metrics["resumed_samples"] == 5
    assert doppler("sweep", "e.yaml", "seed=0", "sweep.shards=7", "output.dir=parts")[0] == 0
    assert results_of("whole") == results_of("broken") == results_of("parts/0")
    assert de.load("parts/0").metrics["groups"] == whole.metrics["groups"]


def test_a_fault_in_a_late_row_is_found_before_any_weights_load(evaluation, doppler, no_weights):
    no_weights()
    Path("e.yaml").write_text(config_yaml(evaluation(rows=[{"q": "Hi", "a": 1}] * 899 + [{"question": "Hi", "a": 1}])))
    for command in ("check", "run"):
        status, _, err = doppler(command, "e.yaml")
        assert status == 2
        assert "rows.jsonl, line 900: task.prompt: the row has no field 'q'; its fields are question, a" in err


def test_check_shows_the_first_prompt_and_prints_only_the_config(evaluation, doppler):
    Path("e.yaml").write_text(text := config_yaml(evaluation()))
    status, out, err = doppler("check", "e.yaml")
    assert (status, out) == (0, text)
    assert "--- prompt ---\nQ: What is 0 + 1?\nA:\n--- target ---\n1\n" in err
    assert "--- prompt ---\n1\n2\n" in doppler("check", "e.yaml", r'task.prompt="{{ a }}\n2"')[2]


def test_rescore_gives_what_a_new_run_would_without_the_model(evaluation, doppler, no_weights):
    de.run(evaluation(*DIGITS, "output.dir=first", **SAMPLED))
    changes = {"occurrence": "first", "grader": "exact", "target": "{{ a % 3 }}", "by": None}
    fresh = de.run(evaluation(*DIGITS, "output.dir=fresh", **SAMPLED | changes))
    overrides = ["task.occurrence=first", "task.grader=exact", "task.target='{{ a % 3 }}'", "task.by=null"]
    again = de.rescore("first", [*overrides, "output.dir=again"])
    assert results_of("again") == results_of("fresh") != results_of("first")
    assert (again.metrics["accuracy"], "groups" in again.metrics) == (fresh.metrics["accuracy"], False)
    assert de.replay("again")
    assert de.compare("first", "again").questions == 6

    no_weights()
    Path("rows.jsonl").write_text('{"q": "Hi", "a": 1}\n')
    assert "rows.jsonl has changed since the run" in doppler("rescore", "first", "task.by=null", "output.dir=x")[2]
    assert not Path("x").exists()
    Path("rows.jsonl").unlink()
    status, out, _ = doppler("rescore", "first", "task.extract=y")
    assert (status, "no_answer_rate 1.0000" in out) == (0, True)
    assert "task.prompt: cannot change without a new run" in doppler("rescore", "first", "task.prompt=x")[2]


@pytest.mark.thorough
def test_a_sweep_is_graded_again_and_ranked_by_any_of_its_figures(evaluation, doppler, no_weights):
    Path("e.yaml").write_text(config_yaml(evaluation(*DIGITS, **SAMPLED)))
    de.sweep("e.yaml", ["task.fewshot.count=0,1", "task.occurrence=first,last", "output.dir=first"])
    fresh = de.run(evaluation(*DIGITS, "task.fewshot.count=1", "output.dir=fresh", **SAMPLED | {"extract": "[12]"}))
    shutil.copytree("first/0", "first/1", dirs_exist_ok=True)
    assert [each.jobs for each in de.compare("first").standings if 1 in each.jobs] == []
    again = de.rescore("first", ["task.extract='[12]'", "output.dir=again"])
    assert [job["status"] for job in again.summary] == ["complete", "not run", "complete", "complete"]
    assert results_of("again/3") == results_of("fresh") != results_of("first/3")
    kept = Path("again/3/receipt.json").read_bytes()
    assert {job["status"] for job in de.resume("again").summary} == {"complete"}
    assert Path("again/3/receipt.json").read_bytes() == kept
    assert de.replay("again")

    no_weights()
    for name in ("pass_at_2", "majority_at_4"):
        compared = de.compare("again/0", "again/3", metric=name)
        expected = [fresh.metrics[name + end] for end in ("", "_low", "_high")]
        assert [compared.b.mean, *compared.b.interval] == pytest.approx(expected)
    status, out, _ = doppler("rescore", "again", "task.grader=exact")
    assert (status, out.count("complete")) == (0, 4)
    for change, words in (("task.occurrence=first", "is swept"), ("seed=3", "seed: cannot change without a new run")):
        assert words in doppler("rescore", "again", change, "output.dir=x")[2]
    assert not Path("x").exists()


def test_sampling_is_refused_where_nothing_is_generated(evaluation):
    with pytest.raises(de.ConfigError, match=r"sampling\.temperature: has no effect with task\.choices.* at 0\.0"):
        evaluation("sampling.temperature=1", **CHOICES)


def test_each_question_can_have_its_own_examples_whatever_the_prompt(evaluation):
    def shown(prompt):
        config = evaluation(prompt=prompt, fewshot={"count": 2, "per_question": True, "answer": ""})
        return [re.findall(r"is (\d)", each.records[0]["prompt"]) for each in QuestionSet(config.task, 0)]

    asked = shown("{{ q }}")
    assert asked == shown("Q: {{ q }}")
    assert all(len(set(numbers)) == 3 for numbers in asked)
    assert len({number for numbers in asked for number in numbers[:2]}) > 3


def test_rescore_refuses_a_target_that_was_part_of_the_prompts(evaluation):
    run = de.run(evaluation(fewshot={"count": 1}))
    with pytest.raises(de.ConfigError, match="also changes the examples"):
        de.rescore(run, ["task.target='{{ a + 1 }}'"])


def test_a_moved_project_replays(evaluation, configure, tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir("old")
    run = de.run(evaluation("output.dir=run", data={"source": "r*.jsonl"}))
    assert run.config.task.data.source == (str(tmp_path / "old/rows.jsonl"),)
    Path("p1.txt").write_text("Hi")
    de.run(configure("task.prompts=p*.txt", "output.dir=generated"))
    monkeypatch.chdir(tmp_path)
    shutil.move("old", "new")
    assert de.replay("new/run")
    assert de.replay("new/generated")


def test_an_installed_grader_is_used_and_its_version_recorded(evaluation, tmp_path, monkeypatch):
    (info := tmp_path / "half_marks-1.5.dist-info").mkdir()
    (info / "METADATA").write_text("Name: half-marks\nVersion: 1.5\n")
    (info / "entry_points.txt").write_text("[doppler_engine.graders]\nhalf = half_marks:half\nodd = half_marks:odd\n")
    Path("half_marks.py").write_text("half = lambda answer, target: 0.5\nodd = lambda answer, target: 'yes'\n")
    monkeypatch.syspath_prepend(tmp_path)
    grader_named.cache_clear()
    run = de.run(evaluation(*DIGITS, grader="half"))
    assert (run.metrics["mean_score"], run.metrics["accuracy"], run.receipt["packages"]["half-marks"]) == (
        0.5,
        0,
        "1.5",
    )
    with pytest.raises(de.InputError, match="id 0: the grader odd must return a bool or a number"):
        de.rescore(run, ["task.grader=odd"])


def test_score_takes_a_data_set_and_gives_figures_by_word_and_byte(checkpoints):
    Path("pages.json").write_text(json.dumps([{"page": "é b " * 9}, {"page": "one"}]))
    settings = ["task.data.source=pages.json", "task.text='{{ page }}'", "task.context=''"]
    settings += ["task.window=16", "task.stride=8"]
    run = de.run(tiny.score_config(checkpoints("plain"), *settings))
    total = sum(row.logprob for row in run.results)
    assert run.metrics["word_perplexity"] == pytest.approx(math.exp(-total / 19))
    assert run.metrics["byte_perplexity"] == pytest.approx(math.exp(-total / 48))
    assert run.metrics["bits_per_byte"] == pytest.approx(-total / 48 / math.log(2))
    assert run.metrics["greedy_match"] == 0
    assert de.replay(run)
    with pytest.raises(de.ConfigError, match=r"task\.prompts: would not be read"):
        tiny.score_config(checkpoints("plain"), *settings, "task.prompts=[Mine]")


def test_examples_and_a_questions_context_are_computed_once(evaluation):
    """Each choice computes only the context's last token again, from whose logits its first token is scored."""
    rows = [{"q": f"{letter} is the question", "a": 0} for letter in "abcde"]
    Path("examples.csv").write_text("q,a\nThe example,1\n")
    task = {"prompt": "{{ q }}", "choices": ["1", "22", "333"], "fewshot": {"source": "examples.csv", "count": 1}}
    run = de.run(evaluation(rows=rows, **task))
    assert run.metrics["prompt_tokens"] == 1 + len("The example1\n\n") + 5 * (len(rows[0]["q"]) - 1 + 1 + 2 + 3)
    alone = de.run(evaluation("kv_cache.prefix_cache=false", rows=rows, **task))
    assert results_of(run.dir) == results_of(alone.dir)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_sharing_a_context_changes_no_bit_with_windows_or_recurrent_state(family, evaluation, checkpoints):
    settings = [f"model.source={checkpoints(family)}"]
    shared, alone = (de.run(evaluation(*settings, f"kv_cache.prefix_cache={on}", **CHOICES)) for on in (True, False))
    assert shared.metrics["cached_prompt_tokens"] > 0
    assert results_of(shared.dir) == results_of(alone.dir)


def test_generate_reads_several_parquet_files(configure):
    for part in range(2):
        rows = [{"prompt": "Hi" * (part + 1), "day": date(2020, 1, 2), "weight": math.nan}]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"p{part}.parquet")
    run = de.run(configure("task.prompts=p*.parquet"))
    metadata = {"day": "2020-01-02", "weight": None}
    assert [(row.id, row.prompt, row.metadata) for row in run.results] == [(0, "Hi", metadata), (1, "HiHi", metadata)]
    assert [Path(file["path"]).name for file in run.receipt["files"][-2:]] == ["p0.parquet", "p1.parquet"]


def test_a_chat_shows_the_rows_tools_and_scores_choices_after_the_answers_opening(evaluation, configure):
    Path("t.jinja").write_text(tools.TEMPLATE)
    chat = ["model.chat_template=t.jinja", "sampling.tool_format=hermes", "kv_cache.dtype=f32"]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    row, task = (
        {"q": "Hi", "a": [], "tools": [tools.tool()]},
        {"chat": True, "system": "Be brief.", "prompt": "{{ q }}"},
    )
    [graded] = de.run(evaluation(*chat, rows=[row], tools="{{ tools }}", grader="tool_calls", **task)).results
    offered, plain = tiny.generate(
        configure(*chat), [{"messages": messages, "tools": row["tools"]}, {"messages": messages}]
    )
    assert (graded.prompt_token_ids, graded.answer, graded.correct) == (offered.prompt_token_ids, "[]", True)
    [chosen] = de.run(evaluation(*chat, rows=[row], choices=["!", "?"], target=0, **task)).results
    with de.Engine(configure(*chat)) as engine:
        [score] = engine.score([{"token_ids": [*plain.prompt_token_ids, ord("!")]}])
    assert (chosen.prompt, chosen.choice_logprobs[0]) == (plain.prompt, score.logprobs[-1])


def test_the_field_of_the_groups_can_be_the_cluster_though_it_is_nested(evaluation):
    run = de.run(evaluation(rows=[{"q": n, "a": 1, "of": {"topic": n % 2}} for n in range(3)], by="of.topic"))
    assert de.compare(run.dir, run.dir, cluster="of.topic").clusters == 2
    with pytest.raises(de.InputError, match=r"rescore` with task\.cluster=q"):
        de.compare(run.dir, run.dir, cluster="q")
