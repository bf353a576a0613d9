"""What docs/limits.md states, and what a stranger's config, template or regular expression cannot do."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

import doppler_engine as de
from doppler_engine import limits
from doppler_engine.config.load import revalidated
from doppler_engine.config.sweep import load_sweep
from doppler_engine.engine.records import PROMPT_RECORD
from doppler_engine.tasks.registry import TASKS
from doppler_engine.text import json_form
from doppler_engine.text.chat import ChatTemplate
from doppler_engine.text.forms import InvalidOutputError, RegexForm
from doppler_engine.text.json_form import JsonForm
from doppler_engine.text.patterns import Expected
from doppler_engine.textfile import read_lines, read_text

BOMB = ["x" * 1000, *(f"${{task.prompts.{index}}}" * 9 for index in range(12))]


def load(text):
    Path("c.yaml").write_text(text)
    return de.load_config("c.yaml")


def aliases(form):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(12))


def nested(levels):
    return json.loads('{"items":' * (levels - 1) + "{}" + "}" * (levels - 1))


def test_the_page_states_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert f" {value:,.0f} " in page, name


@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param("a: " + "[" * 5000 + "]" * 5000, "more than 32 levels", id="nesting"),
        pytest.param(aliases("[@, @, @, @, @]"), "more than 100,000 values", id="aliases"),
        pytest.param(aliases("{<<: [@, @, @, @, @]}"), "more than 100,000 values", id="merges"),
        pytest.param(f"a: &a {'x' * 3000}\nb: [{'*a,' * 1000}]", "2,097,152 characters", id="aliased text"),
        pytest.param(f"defaults: [base]\ntask: {{prompts: {BOMB}}}", "interpolations written out", id="interpolation"),
        pytest.param("defaults: [base]\nseed: ${output.dir}\noutput:\n  dir: ${seed}", "back to itself", id="cycle"),
    ],
)
def test_a_config_cannot_grow_without_bound(text, words):
    with pytest.raises(de.InputError, match=words):
        load(text)


def test_an_interpolation_is_not_resolved_while_files_are_merged():
    Path("other.yaml").write_text(f"task: {{prompts: {BOMB}}}\nseed: ${{task.prompts.12}}")
    with pytest.raises(de.InputError, match="interpolations written out"):
        load("defaults: [base, other]\nseed: 1")


def test_interpolations_by_relative_key_index_and_way_of_another():
    config = load(
        "defaults: [base]\nsampling: {stop: '${task.prompts}', top_k: '${.max_tokens}', max_tokens: 7}\n"
        "task: {prompts: [a, '${task.prompts[0]}b']}\nmodel: {revision: '${sampling.stop.1}${..sampling.top_k}'}"
    )
    assert (config.sampling.stop, config.sampling.top_k, config.model.revision) == (("a", "ab"), 7, "ab7")


def test_text_that_is_joined_into_an_interpolation_stays_text():
    config = load("defaults: [base]\ntask: {prompts: [$, '${task.prompts.0}{oc.env:HOME}', '${task.prompts.1}']}")
    assert config.task.prompts[2] == "${oc.env:HOME}"


def test_files_that_include_one_another_are_refused():
    Path("a.yaml").write_text("defaults: [b]")
    Path("b.yaml").write_text("defaults: [a]")
    with pytest.raises(de.ConfigError, match="include one another"):
        load("defaults: [base, a]")


def test_a_config_too_large_to_be_read_back_does_not_run():
    config = de.load_config()
    with pytest.raises(de.InputError, match="100,000 values"):
        revalidated(replace(config, task=replace(config.task, prompts=("a",) * 100_000)))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["seed=range(1000000000)"], "more than 10,000 jobs"),
        (
            ["seed=range(1000000000)", "sweeper=optuna", "sweeper={metric:accuracy,direction:maximize}"],
            "more than 10,000 jobs",
        ),
        (["seed=range(101)", "sweep.shards=100"], "more than 10,000 parts"),
        (["seed=shuffle(range(1000000000))"], "another order each time"),
        (["seed=range(0,1,0)"], "cannot be read"),
        # Each newline would begin a command in the script that Slurm runs.
        (["launcher=submitit_slurm", "launcher.partition='gpu\n'"], "launcher.partition: must be a Slurm name"),
        (["seed=1,2", "output.dir='a\nb'"], "output.dir: must be a path without control characters"),
    ],
)
def test_a_sweep_is_refused(overrides, words):
    with pytest.raises(de.ConfigError, match=words):
        load_sweep(TASKS, None, overrides, ())


def test_a_section_that_must_go_has_no_other_fault():
    with pytest.raises(de.ConfigError) as refusal:
        de.load_config(None, ["task=energy", "model.source=x"])
    assert refusal.value.faults == (("model", "has no effect on this task; remove it"),)


def test_a_long_line_a_large_file_and_a_device_are_refused():
    (path := Path("p.txt")).write_text("a\n" + "x" * limits.MAX_LINE_CHARACTERS + "\n")
    assert [len(line) for line in read_lines(path)] == [2, limits.MAX_LINE_CHARACTERS + 1]
    with pytest.raises(de.InputError, match="larger than 8,388,608 bytes"):
        de.load_config(path)
    path.write_text("a\n" + "x" * (limits.MAX_LINE_CHARACTERS + 1))
    with pytest.raises(de.InputError, match="line 2: longer than"):
        list(read_lines(path))
    with pytest.raises(de.InputError, match="a pipe or a device"):
        read_text(Path(os.devnull))


def test_records_and_schemas_have_64_levels():
    assert PROMPT_RECORD.checked({"prompt": "a", "metadata": nested(63)})
    with pytest.raises(de.InputError, match="64 levels"):
        PROMPT_RECORD.checked({"prompt": "a", "metadata": nested(64)})
    assert json_form.schema_faults(nested(64)) == []
    assert "64 levels" in json_form.schema_faults(nested(65))[0]
    assert "1,048,576 characters" in json_form.schema_faults({"title": "x" * 2**20})[0]


def test_placing_a_fault_compiles_a_schema_only_a_few_times_over(monkeypatch):
    compiled, compile_ = [], json_form._compiler_error
    monkeypatch.setattr(json_form, "_compiler_error", lambda part: compiled.append(part) or compile_(part))
    definitions = {f"d{n}": {"type": "string"} for n in range(200)} | {"bad": {"pattern": "(?=a)b"}}
    schema = {"$defs": definitions, "items": {"$ref": "#/$defs/bad"}}
    assert json_form.schema_faults(schema)[0].startswith("#/$defs/bad: ")
    assert len(json.dumps(compiled)) < 3 * len(json.dumps(schema))


def repeated(step):
    return f"{{% set n = namespace(x='ab', i=3) %}}{{% for _ in range(99) %}}{{% set {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'x' * 10**12 }}",
        "{{ 9 ** (9 ** 12) }}",
        "{{ 'x'.ljust(10**12) }}",
        "{{ 'x' | center(1000000000000) }}",
        "{{ ['x'] | map('center', 10**12) | list }}",
        "{{ [1] | batch(10**12, 0) | list }}",
        "{{ '%999999999999d' % 1 }}",
        "{{ '{:{}}'.format(1, 10**12) }}",
        "{{ [[1]] | tojson(indent=10**12) }}",
        "{{ 'a' | indent(10**12) }}",
        "{% set x = 'x' * 10**6 %}{{ x.replace('x', x) }}",
        "{% set x = 'x' * 10**6 %}{{ x.join(x) }}",
        "{% set x = 'x' * 10**6 %}{{ x | join(x) }}",
        "{% set x = 'x' * 10**6 %}{% for _ in x %}{{ x }}{% endfor %}",
        repeated("n.x = n.x + n.x"),
        repeated("n.x = n.x ~ n.x"),
        repeated("n.x = [n.x * 99, n.x]"),
        repeated("n.i = n.i * n.i"),
    ],
)
def test_a_template_cannot_fill_memory(template):
    with pytest.raises(de.InputError, match=r"it makes .*more than"):
        ChatTemplate(template, {}).render([], None, {})


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
    ],
)
def test_a_template_cannot_run_for_ever(template, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.01)
    with pytest.raises(de.InputError, match="it runs for more than"):
        ChatTemplate(template, {}).render([], None, {})


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ lipsum() }}", "undefined"),
        ("{{ [1, 2] | random }}", "No filter"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ '{0.__globals__[json]}'.format(raise_exception) }}", "unsafe"),
        ("{% for a in b %}" * 25 + "{% endfor %}" * 25, "nested too deeply"),
    ],
)
def test_a_template_has_no_chance_files_or_internals(template, words):
    with pytest.raises(de.InputError, match=words):
        ChatTemplate(template, {}).render([], None, {})


def test_a_regular_expression_cannot_run_for_ever_or_fill_memory(monkeypatch):
    monkeypatch.setattr(limits, "MAX_REGEX_SECONDS", 0.01)
    endless, text = "^((a|aa)+b|a+c)$", "a" * 90 + "c"
    with pytest.raises(de.InputError, match="takes more than"):
        Expected([endless], "regex").matches(text)
    with pytest.raises(InvalidOutputError, match="takes more than"):
        RegexForm(endless[1:-1], 1).value_of(text)
    for schema, value in (
        ({"pattern": endless}, text),
        ({"items": {"$schema": "https://json-schema.org/draft/2020-12/schema", "pattern": endless}}, [text]),
        ({"patternProperties": {endless: {}}}, {text: 1}),
        ({"additionalProperties": False, "patternProperties": {endless: {}}}, {text: 1}),
    ):
        with pytest.raises(InvalidOutputError, match="takes more than"):
            JsonForm(schema, 1).value_of(json.dumps(value))
    with pytest.raises(de.InputError, match="written out"):
        Expected(["((a{999}){999}){999}"], "regex")


def test_repeats_multiply_only_where_one_holds_another():
    uuid = "-".join(f"([0-9a-f]){{{count}}}" for count in (8, 4, 4, 4, 12))
    assert Expected([uuid], "regex").matches("0123abcd-0000-1111-2222-0123456789ab")
    assert Expected(["(?x) a{99} b{99} c{99}"], "regex")
    for pattern in (r"(a{999}[]()]\(){999}", "(a{999})(?#[){999}]", "(?x)(a{999}) #(\n{999}"):
        with pytest.raises(de.InputError, match="written out"):
            Expected([pattern], "regex")
