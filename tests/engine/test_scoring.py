"""task=score, `expected`, and the figures of both."""

import json
import math

import numpy as np
import pytest

import doppler_engine as de
from doppler_engine.config.schema import find_faults
from tests.oracle.record import NEW_TOKENS, PROMPT_LENGTHS, read_reference
from tests.support import tiny

PRINTABLE = "sampling.logit_bias={" + ",".join(f"{token}:30" for token in range(97, 123)) + "}"


@pytest.fixture
def score(checkpoints):
    def score(records, *overrides):
        return de.run(tiny.score_config(checkpoints("plain"), tiny.write_records(records), *overrides))

    return score


def test_scores_equal_the_recorded_values_of_transformers(kernel_set, score):
    samples = read_reference()["models"]["plain"]
    prompts = [tiny.token_prompt(length)["token_ids"] for length in PROMPT_LENGTHS]
    run = score(
        [{"token_ids": prompt + sample["token_ids"]} for prompt, sample in zip(prompts, samples, strict=True)],
        *kernel_set,
    )
    for result, sample in zip(run.results, samples, strict=True):
        assert find_faults(vars(result), "score.json") == []
        assert result.logprobs[0] is None
        np.testing.assert_allclose(result.logprobs[-NEW_TOKENS:], sample["logprobs"], rtol=0, atol=5e-5)
    assert [result.is_greedy for result in run.results] == [True, False, False]
    logprobs = np.concatenate([result.logprobs[1:] for result in run.results])
    assert find_faults(run.metrics, "metrics.json") == []
    assert run.metrics["perplexity"] == pytest.approx(math.exp(-logprobs.mean()))
    assert run.metrics["mean_logprob_stderr"] == pytest.approx(logprobs.std(ddof=1) / math.sqrt(len(logprobs)))


def test_scores_have_the_same_bytes_whatever_the_batch_chunk_and_prefix_cache(backend, score):
    question = {
        "context": "A long context that several choices share: " * 2,
        "choices": ["yes", "no", "perhaps"],
        "answer": 1,
    }
    records = [question, {"text": "x" * 300}, tiny.token_prompt(2), question | {"id": "again"}]
    first = score(records, backend)
    second = score(
        records, backend, "scheduler.prefill_chunk=7", "scheduler.max_batch=1", "kv_cache.prefix_cache=false"
    )
    assert first.metrics["cached_prompt_tokens"] > 300 > second.metrics["cached_prompt_tokens"]
    assert (first.dir / "results.jsonl").read_bytes() == (second.dir / "results.jsonl").read_bytes()


@pytest.mark.parametrize("length", [9, 10, 13, 14])
def test_each_window_is_full_and_has_one_start_token(length, score):
    tokens = [tiny.BOS, *b"abcdefghijklmn"[:length]]
    [whole] = score([{"text": "abcdefghijklmn"[:length]}], "task.window=10", "task.stride=4").results
    ends = [end for end in (10, 14) if end < len(tokens)] + [len(tokens)]
    windows = score([{"token_ids": [tiny.BOS, *tokens[end - 9 : end]]} for end in ends]).results
    expected = [None]
    for end, window in zip(ends, windows, strict=True):
        expected += window.logprobs[len(expected) - end :]
    assert (whole.token_ids, whole.logprobs, "".join(whole.token_texts)) == (tokens, expected, "<s>" + whole.text)


def test_context_and_continuation_are_tokenised_together(score):
    pairs = [("a ", "b"), ("a", " b"), ("ac", "d"), ("", "a")]
    records = [{"context": context, "continuation": continuation} for context, continuation in pairs]
    results = score(records, tiny.write_merging_tokenizer()).results
    assert [result.token_ids[1:] for result in results] == [[97, 260], [97, 260], [97, 261], [97]]
    assert [result.logprobs.count(None) for result in results] == [2, 2, 2, 1]
    assert results[0].logprob == results[1].logprob == results[1].logprobs[-1]


def test_every_choice_is_scored_from_where_the_first_parts_from_the_context(score):
    # Only "d" merges with the context's end.
    records = [
        {"context": "ac", "choices": ["x", "d", "yz"], "answer": 0},
        *({"text": f"ac{end}"} for end in ("x", "d", "yz")),
    ]
    results = score(records, tiny.write_merging_tokenizer()).results
    assert [choice.token_ids[2:] for choice in results[:3]] == [[99, 120], [261], [99, 121, 122]]
    for choice, whole in zip(results[:3], results[3:], strict=True):
        assert choice.logprobs == [None, None, *whole.logprobs[2:]]


@pytest.mark.parametrize(
    ("named", "first"),
    [({"bos_token": "<s>", "eos_token": "</s>"}, tiny.BOS), ({"eos_token": "<|turn|>"}, tiny.TURN), ({}, tiny.EOS)],
)
def test_an_empty_context_is_the_start_token_or_else_the_end_token(named, first, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model")
    tiny.write_json(folder / "tokenizer.json", tiny.byte_tokenizer() | {"post_processor": None})
    tiny.write_json(folder / "tokenizer_config.json", named)
    records = [{"context": "", "choices": ["ab", "c"], "answer": 0}, {"token_ids": [first, *b"ab"]}]
    choice, _, whole = de.run(tiny.score_config(folder, tiny.write_records(records))).results
    assert (choice.token_ids, choice.logprobs) == (whole.token_ids, whole.logprobs)


def test_multiple_choice_accuracy(score):
    choices = [*(letter * 2 for letter in "abcdefgh"), "ij" * 3, "z"]
    alone = score([{"context": "Q:", "continuation": choice} for choice in choices]).results
    likeliest = int(np.argmax([result.logprob for result in alone]))
    per_byte = int(np.argmax([result.logprob / len(result.text) for result in alone]))
    assert likeliest != per_byte
    run = score(
        [
            {"context": "Q:", "choices": choices, "answer": answer}
            for answer in (likeliest, likeliest, likeliest, per_byte)
        ]
    )
    assert [result.logprob for result in run.results] == [result.logprob for result in alone] * 4
    assert [run.metrics[name] for name in ("accuracy", "accuracy_stderr", "accuracy_per_byte")] == pytest.approx(
        [0.75, 0.25, 0.25]
    )


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "x"}, "prompt is not a known key"),
        ({"context": "x"}, "exactly one of"),
        ({"text": ""}, "no token to score"),
        ({"context": "x", "choices": ["a", "b"], "answer": 2}, "count from 0"),
        ({"context": "x" * 300, "continuation": "y"}, "302 tokens, more than task.window=256"),
    ],
)
def test_a_bad_record_is_named(record, words, score):
    with pytest.raises(de.InputError, match=f"line 2: .*{words}"):
        score([{"text": "fine"}, record])


def test_nan_ends_the_scoring(backend, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "model", edit=lambda tensors: tensors["lm_head.weight"][9].fill(np.nan))
    with pytest.raises(de.RunError, match="NaN"):
        de.run(tiny.score_config(folder, backend))


def test_scoring_has_no_sampling_section(score):
    with pytest.raises(de.ConfigError, match="sampling: has no effect"):
        score([], "sampling=creative")
    saved = score([{"text": "ab"}]).dir / "config.yaml"
    assert "sampling:" not in saved.read_text()
    assert de.load_config(saved, ["task=generate"]).sampling.max_tokens == 128


@pytest.mark.parametrize(
    ("match", "right", "wrong"),
    [("exact", " {text}\n", "{part}"), ("contains", "{part}", "{text}!"), ("regex", "^.{part}", "^{part}$")],
)
def test_generated_text_is_matched_against_expected(match, right, wrong, configure):
    [plain] = tiny.generate(configure(PRINTABLE), ["Hi"])
    right, wrong = (answer.format(text=plain.text, part=plain.text[1:5]) for answer in (right, wrong))
    records = [{"prompt": "Hi", "expected": expected} for expected in (right, wrong, [wrong, right], wrong)]
    run = de.run(configure(PRINTABLE, tiny.write_records(records), f"task.match={match}", "task.samples=2"))
    assert [result.correct for result in run.results[::2]] == [True, False, True, False]
    # Four prompts, not eight samples.
    assert (run.metrics["accuracy"], run.metrics["accuracy_stderr"]) == pytest.approx((0.5, math.sqrt(1 / 12)))
    assert json.loads((run.dir / "metrics.json").read_text())["tokens_per_sample"] == 12


@pytest.mark.parametrize(
    ("match", "record", "words"),
    [
        ("null", {"expected": "a"}, "set task.match"),
        ("exact", {}, "needs `expected`"),
        ("regex", {"expected": "("}, "not a regular"),
    ],
)
def test_expected_and_match_go_together(match, record, words, configure):
    with pytest.raises(de.InputError, match=words):
        de.run(configure(tiny.write_records([{"prompt": "Hi", **record}]), f"task.match={match}"))
