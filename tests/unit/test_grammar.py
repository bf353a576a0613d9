"""Forms and their masks, on a tokenizer whose tokens are bytes."""

import calendar
import json
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import numpy as np
import pydantic
import pytest

import doppler_engine as de
from doppler_engine.text.forms import ChoiceForm, InvalidOutputError, RegexForm
from doppler_engine.text.grammar import Grammar, Matcher, Vocabulary
from doppler_engine.text.json_form import JsonForm
from doppler_engine.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.forms import array, closed, integer, string

TOKENIZER = Tokenizer(json.dumps(tiny.byte_tokenizer()), "test")
STOPS = (tiny.EOS, tiny.TURN)
VOCABULARY = Vocabulary(TOKENIZER, tiny.VOCABULARY, STOPS)
PATTERNED = closed(a=string()) | {"patternProperties": {"^n": {"type": "integer"}}}


def allowed(matcher):
    return set(np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist())


def can_write(grammar, text):
    matcher = Matcher(grammar)
    for token in text.encode():
        if token not in allowed(matcher):
            return False
        matcher.push(token)
    return allowed(matcher) >= set(STOPS)


def writable(form, *texts):
    grammar = Grammar(form, VOCABULARY)
    return [text for text in texts if can_write(grammar, text)]


def test_white_space_is_capped_except_inside_strings():
    schema, spaced = closed(a=string()), ['{"a":""}', '{"a":"     "}', '{"a": ""}', '{\n  "a": ""\n}']
    too_long = ['{"a":    ""}', '{\n \t\r"a":""}', '{"a":""    }', '    {"a":""}', '{"a":""}    ']
    assert writable(JsonForm(schema, 3), *spaced, *too_long) == spaced
    assert writable(JsonForm(schema, 0), *spaced) == spaced[:2]
    assert writable(RegexForm(r"a\s*b", 2), "ab", "a \nb", "a \n b") == ["ab", "a \nb"]


def test_every_stop_token_is_allowed_exactly_where_the_text_is_complete():
    matcher = Matcher(Grammar(RegexForm("ab?", 8), VOCABULARY))
    assert allowed(matcher) == {ord("a")}
    matcher.push(ord("a"))
    assert (allowed(matcher), matcher.is_finished) == ({ord("b"), *STOPS}, False)
    matcher.push(ord("b"))
    assert (allowed(matcher), matcher.is_finished) == (set(STOPS), True)


@pytest.mark.parametrize("head_rows", [258, 400], ids=["narrower", "wider"])
def test_a_mask_fits_the_head_whatever_the_tokenizer(head_rows):
    matcher = Matcher(Grammar(RegexForm("(?s).*", 8), Vocabulary(TOKENIZER, head_rows, (tiny.EOS,))))
    assert len(matcher.mask()) == -(-head_rows // 32)
    assert {token for token in allowed(matcher) if token > 255} == {tiny.EOS}


def test_choices_and_constants_are_literal_even_if_they_spell_a_special_token():
    choices = ["a.b", 'say "x"\\', "line\nbreak", "東京", "a", "x</s>y", "\x7f\x01", "/"]
    assert writable(ChoiceForm(choices, 8), *choices, "axb", "a.", "") == choices
    assert writable(JsonForm({"const": "<|turn|>"}, 8), '"<|turn|>"')
    assert writable(RegexForm(r"a<\|turn\|>", 8), "a<|turn|>")


def test_classes_in_a_regex_are_ascii():
    assert writable(RegexForm(r"\d\w", 8), "1a", "٣a", "1é") == ["1a"]


def test_only_real_dates_can_be_written():
    years = (0, 1, 4, 1900, 1996, 2000, 2023, 2024, 2100)
    dates = {
        f'"{year:04}-{month:02}-{day}"': year > 0 and day <= calendar.monthrange(year, month)[1]
        for year in years
        for month in (1, 2, 11)
        for day in (28, 29, 31)
    }
    assert writable(JsonForm(string(format="date"), 8), *dates) == [date for date in dates if dates[date]]
    times = [f'"{year}-02-29T10:00:00Z"' for year in (2024, 2023)]
    assert writable(JsonForm(string(format="date-time"), 8), *times) == times[:1]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (closed(a=array({}, contains={})), "#/properties/a/contains: cannot be enforced"),
        ({"propertyNames": {"pattern": "a", "maxLength": 2}}, "#/propertyNames: cannot be enforced"),
        ({"propertyNames": {"enum": ["a"]}, "properties": {"b": {}}}, "#/propertyNames: cannot be enforced"),
        ({"propertyNames": {"$ref": "other.json"}}, "#/propertyNames: cannot be enforced"),
        (string(format="starts_with"), "Unknown format"),
        (string(pattern=r"\p{Nothing}"), "property not found"),
        ({"anyOf": [{}, {"not": {}}], "if": {}}, "#/if: cannot be enforced token by token; #/anyOf/1/not: cannot"),
        ({"$defs": {"a/b": {"multipleOf": 0.1}}}, "#/$defs/a~1b/multipleOf: can be enforced only for a whole"),
        (array(string(maxlength=3)), "#/items/maxlength: is not a keyword that can be enforced; did you mean maxL"),
        ({"x-guidance": {"lenient": True}}, "#/x-guidance: is not a keyword"),
        ({"additionalItems": False}, "#/additionalItems: is not a keyword"),
        ({"minProperties": 2}, "#/minProperties: cannot be enforced where names are free"),
        (closed(a={"$ref": "other.json"}), "#/properties/a/$ref: other.json is outside the schema"),
        (closed(a={"$ref": "#/$defs/b"}), "#/properties/a: Pointer '/$defs/b' does not exist"),
        (closed(a=string(), b=string(format="colour")), "#/properties/b: Unknown format: colour"),
        (array(string(pattern="a(?=b)")), "#/items: look-around"),
        (array(string(pattern="(")), "#/items/pattern: '(' is not a 'regex'"),
        (string(pattern="a{99999999999}"), "#/pattern: 'a{99999999999}' is not a 'regex'"),
        ({"patternProperties": {"(?a)(?u)": {}}}, "#/patternProperties: '(?a)(?u)' is not a 'regex'"),
        (array({"oneOf": [integer(0, 5), integer(3, 9)]}), "#/items: oneOf cannot be enforced"),
        (array(closed(a=integer(3, 2)), minItems=1), "Unsatisfiable schema"),
        (closed(a={"type": "text"}), "#/properties/a/type: 'text' is not"),
        ({"$schema": "draft-04"}, "#/$schema: 'draft-04' is none of the drafts"),
        ({"const": float("nan")}, "#: Out of range float"),
        ({"$ref": "#"}, "no token leads to a text that fits"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_place(schema, message):
    with pytest.raises(de.InputError, match=re.escape(message)):
        Grammar(JsonForm(schema, 8), VOCABULARY)


class Colour(StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


UUID4 = "1b4e28ba-2fa1-41d2-883f-0016d3cca427"


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {}),
        (set[int], [2, 1], ["a"]),
        (pydantic.UUID4, UUID4, UUID4.replace("-41", "-11")),
        (dict[Colour, int], {"blue": 1}, {"green": 1}),
        (dict[Colour, dict[Literal["a", "b"], set[int]]], {"red": {"b": [1]}}, {"red": {"c": [1]}}),
        (dict[UUID, int], {UUID4: 1}, {"a": 1}),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
        (Annotated[str, pydantic.Field(pattern=r"^\p{L}+$")], "é東", "a1"),
        (pydantic.IPvAnyAddress, "::1", "a"),
        (Path, "a/b", 1),
    ],
)
def test_pydantics_schemas(kind, good, bad):
    adapter = pydantic.TypeAdapter(kind)
    form, texts = JsonForm(adapter.json_schema(), 8), [json.dumps(each, ensure_ascii=False) for each in (good, bad)]
    assert writable(form, *texts) == texts[:1]
    assert form.value_of(texts[0]) == good
    assert adapter.validate_json(texts[0])


def test_zods_records_and_named_patterns():
    values = string(format="starts_with", pattern="^a.*")
    record = {"type": "object", "propertyNames": string(), "additionalProperties": values}
    assert writable(JsonForm(record, 8), '{"k":"ab"}', '{"k":"b"}') == ['{"k":"ab"}']


def test_hundreds_of_optional_properties():
    schema = {"type": "object", "properties": {f"p{number}": True for number in range(520)}}
    assert writable(JsonForm(schema, 8), '{"p1":1,"p519":2}')


def test_names_of_keywords_may_be_data_and_older_drafts_keep_their_meaning():
    schema = closed(**{"not": {"const": {"if": 1}, "description": "Any", "x-note": {"uniqueItems": True}}})
    assert writable(JsonForm(schema, 8), '{"not":{"if":1}}')
    pair = array([integer(0, 9)], additionalItems=False) | {"$schema": "http://json-schema.org/draft-07/schema#"}
    assert writable(form := JsonForm(pair, 8), "[1]", "[1,2]") == ["[1]"]
    assert form.value_of("[1]") == [1]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("(", "not a regular"), ("[[:alpha:]]", "nested set"), (r"(a)\1", "backreferences"), ("a {9}b", "no token leads")],
)
def test_a_regex_that_cannot_be_enforced_is_refused(pattern, message):
    with pytest.raises(de.InputError, match=message):
        Grammar(RegexForm(pattern, 8), VOCABULARY)


@pytest.mark.parametrize(
    ("form", "text", "message"),
    [
        (JsonForm(closed(a=integer(0, 3)), 8), '{"a": 4}', "fails the schema at #/a: 4 is greater"),
        (JsonForm(string(format="date"), 8), '"2023-02-29"', "is not a 'date'"),
        (JsonForm(PATTERNED, 8), '{"a": "", "n1": 2, "n2": ""}', "at #/n2: '' is not of type 'integer'"),
        (JsonForm(PATTERNED, 8), '{"a": "", "n1": 2, "b": 3}', "'b' was unexpected"),
        (JsonForm(array({}, uniqueItems=True), 8), "[1, 1]", "non-unique"),
        (JsonForm({}, 8), "1e999", "cannot be read"),
        (RegexForm("a+", 8), "aab", "does not match"),
        (ChoiceForm(["a"], 8), "b", "none of the choices"),
    ],
)
def test_finished_text_is_checked_without_the_grammar(form, text, message):
    with pytest.raises(InvalidOutputError, match=message):
        form.value_of(text)


def test_a_tokenizer_whose_tokens_are_not_bytes_is_refused():
    tokenizer = Tokenizer(json.dumps(tiny.byte_tokenizer() | {"decoder": None}), "test")
    with pytest.raises(de.ConfigError, match=r"model\.tokenizer: a grammar needs a byte-level"):
        Vocabulary(tokenizer, tiny.VOCABULARY, STOPS)
