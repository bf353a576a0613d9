import json
import random
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine.text.chat import ChatTemplate, normalised
from doppler_engine.text.stream import Detokenizer, StopFilter
from doppler_engine.text.tokenizer import Tokenizer
from tests.support import tiny

BYTES = Tokenizer(json.dumps(tiny.byte_tokenizer()), "bytes")
WORDS = ["▁I", "▁opened", "▁the", "▁door", "way", "▁"]
# As Llama 2's: a space is part of a word, the first space is dropped, and unknown characters are spelt in bytes.
SENTENCEPIECE = Tokenizer(
    json.dumps(
        {
            "version": "1.0",
            "decoder": {
                "type": "Sequence",
                "decoders": [
                    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                    {"type": "ByteFallback"},
                    {"type": "Fuse"},
                    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
                ],
            },
            "model": {
                "type": "BPE",
                "byte_fallback": True,
                "vocab": {token: id for id, token in enumerate([*(f"<0x{byte:02X}>" for byte in range(256)), *WORDS])},
                "merges": [],
            },
        }
    ),
    "sentencepiece",
)


def streamed(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [detokenizer.push(token) for token in tokens]


@pytest.mark.parametrize("tokenizer", [BYTES, SENTENCEPIECE], ids=["bytes", "sentencepiece"])
@pytest.mark.parametrize("prompt", ["x", "終🙂"])
def test_no_piece_splits_a_character_wherever_the_tokens_are_cut(tokenizer, prompt):
    data = "a🙂東京é👩‍🔬b".encode()
    for cut in range(len(data) + 1):
        assert "".join(streamed(tokenizer, list(prompt.encode()), data[:cut])) == data[:cut].decode(errors="ignore")


def test_a_continuation_keeps_its_leading_space():
    i, opened, the, door, way, space = (SENTENCEPIECE.token_id(word) for word in WORDS)
    assert streamed(SENTENCEPIECE, [i, opened, the], [door, way, space, space, the]) == [
        " door",
        "way",
        " ",
        " ",
        " the",
    ]
    assert streamed(SENTENCEPIECE, [i, space], [door]) == [" door"]


def test_ids_past_the_tokenizer_have_no_text_and_special_tokens_are_spelt_out():
    assert streamed(BYTES, [65], [66, 270, 276, tiny.TURN, 67]) == ["B", "", "", "<|turn|>", "C"]


def test_a_stored_truncation_never_cuts_a_prompt():
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    tokenizer = Tokenizer(json.dumps(tiny.byte_tokenizer() | {"truncation": truncation}), "truncating")
    assert tokenizer.encode("abcd", add_special_tokens=True) == [tiny.BOS, *b"abcd"]


def test_a_stop_that_starts_inside_a_token_is_never_streamed():
    stops = StopFilter(["ig do"])
    assert [stops.push(piece) for piece in ("a", " big", " dog")] == ["a", " b", ""]
    assert stops.stopped


def test_a_near_match_is_released_at_the_end():
    stops = StopFilter(["ig do"])
    assert (stops.push("a big d"), stops.stopped, stops.flush()) == ("a b", False, "ig d")


def test_the_text_does_not_depend_on_how_it_was_cut():
    choose = random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(choose.choices("abc", k=length)) for length in (14, 3, 4, 5))
        end = next((end for end in range(15) if text[:end].endswith(tuple(stops))), None)
        expected = text if end is None else text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
        stop_filter, shown, size = StopFilter(stops), "", choose.randint(1, 6)
        for start in range(0, 14, size):
            shown += "" if stop_filter.stopped else stop_filter.push(text[start : start + size])
        assert shown + stop_filter.flush() == expected


def render(template, messages=(), date="2024-02-29"):
    return ChatTemplate(template, {}).render(list(map(normalised, messages)), date, {})


def test_a_template_sees_the_date_of_the_config():
    assert render("{{ strftime_now('%d %b %Y') }}") == "29 Feb 2024"
    with pytest.raises(de.ConfigError, match=r"task\.chat_date"):
        render("{{ strftime_now('%Y') }}", date=None)


def test_tool_calls_in_openai_form_reach_the_template_as_mappings():
    message = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": '{"b": 1, "a": "<é>"}'}}],
    }
    template = "[{{ messages[0].content }}]{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    assert render(template, [message]) == '[]{"b": 1, "a": "<é>"}'


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "Expected"),
        ("{{ 'a' | truncate(1) }}", "expected length"),
        (r"{{ '\ud800' }}", "surrogates"),
    ],
)
def test_a_failing_template_is_reported(template, words):
    with pytest.raises(de.InputError, match=words):
        render(template)


def test_text_parts_are_joined():
    message = {"role": "user", "content": [{"type": "text", "text": "Wh"}, {"type": "text", "text": "y?"}]}
    assert render("{{ messages[0].content }}", [message]) == "Why?"


def test_messages_reach_the_template_as_in_transformers():
    message = {"role": "assistant", "content": "Hi", "tool_calls": None, "reasoning": "Hm"}
    template = "{% set m = messages[0] %}{{ 'tool_calls' in m }} {{ m.reasoning_content }} {{ m.thinking }}"
    assert render(template, [message]) == "False Hm Hm"


def test_a_special_token_of_half_a_character_is_refused(tmp_path):
    tiny.write_small_files(tmp_path, tiny.SETTINGS)
    tiny.write_json(tmp_path / "tokenizer_config.json", {"eos_token": "\ud800"})
    with pytest.raises(de.InputError, match="eos_token is not valid Unicode"):
        tiny.resolved(tiny.config(tmp_path))


def test_a_role_in_another_case_is_refused():
    with pytest.raises(de.InputError, match="'User' as 'user'"):
        render("", [{"role": "User", "content": "Hi"}])


def test_bounded_operations_give_their_usual_values():
    template = (
        "{% for a, b in [(1, 'x'), (2, 'y')] if a > 1 %}{{ a ** 3 ~ b * 2 }}{% endfor %} {{ 'abc'[1:] + '%03d' % 7 }} "
        "{{ '-'.join(['a', 'b'] | map('upper')) }} {{ [1, 2] | select | join(',') | replace(',', ';') }} "
        "{% filter indent(2, true) %}{{ '{}!'.format('a').replace('!', '?') }}{% endfilter %}"
    )
    assert render(template) == "8yy bc007 A-B 1;2   a?"


@pytest.mark.parametrize(("span", "expected"), [(slice(2, 4), " bcd"), (slice(1, 3), " b"), (slice(5, 6), "東")])
def test_a_span_has_each_token_that_holds_any_of_it(span, expected):
    tiny.write_merging_tokenizer()
    tokenizer, text = Tokenizer(Path("merging.json").read_text(), "merging"), "a bcd東e"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert tokenizer.decode(tokens[tokenizer.tokens_of(text, span)]) == expected
