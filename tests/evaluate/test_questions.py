"""From rows to prompts, choices and targets. No model is needed."""

import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import doppler_engine as de
from doppler_engine import textfile
from doppler_engine.tasks.data.templates import RowTemplate
from doppler_engine.tasks.evaluate.questions import QuestionSet

ROW = {"n": 3, "list": ["a", "b"], "none": None, "Best Answer": "x", "deep": {"items": [1]}, "text": "{{ n }} ${n}"}
TABLE = [{"q": 'Hi, "you"\né', "a": "1"}, {"q": "Bye", "a": "2"}]


@pytest.fixture
def questions(evaluation):
    def questions(*overrides, **task):
        config = evaluation(*overrides, **task)
        return list(QuestionSet(config.task, config.seed))

    return questions


def prompts(questions):
    return [question.records[0]["prompt"] for question in questions]


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("{{ n }}", 3),
        (" {{ n }}\n", " 3\n"),
        ("{{ list | map('regex_replace', '^', ' ') }}", [" a", " b"]),
        ("{% if n > 2 %}{{ list }}{% endif %}", ["a", "b"]),
        ("{% filter upper %}{{ list[0] }}{% endfilter %}", "A"),
        ("{{ row['Best Answer'] }}{{ none or '' }}", "x"),
        ("{{ deep.items }}", [1]),
        ("{{ text }}", "{{ n }} ${n}"),
        ("{{ '[1, \"é\"]' | fromjson | tojson }}", '[1, "é"]'),
    ],
)
def test_a_template_of_one_expression_keeps_its_type(source, value):
    assert RowTemplate("key", source).value(ROW) == value


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ txet }}", "no field 'txet'; its fields are n, list, none, Best Answer, deep, text; did you mean text"),
        ("{{ [n, absent] }}", "no field 'absent'"),
        ("{{ deep.item }}", "no field 'item' among items"),
        ("Hint: {{ none }}", "writes a value that is null"),
        ("{{ text ~ none }}", "null would become a text"),
        ("{{ [text, row.none] | map('trim') }}", "null would become a text"),
        ("{{ ['\\ud800'] }}", "not valid Unicode"),
        ("{{ text.strip }}", r"call it with \(\)"),
        ("{{ list[2] }}", "no element 2"),
        ("{{ text.__class__ }}", "unsafe"),
        ("text", "is the plain text 'text'"),
        ("{{ Best Answer }}", r'row\["Best Answer"\]'),
        ("{{ (text * 999) | regex_replace('', text * 999) }}", "more than 16,777,216 characters"),
    ],
)
def test_a_template_that_would_give_nonsense_is_refused(source, words):
    with pytest.raises(de.InputError, match=words):
        RowTemplate("key", source).value(ROW)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jsonl", "\n".join(map(json.dumps, TABLE))),
        ("t.json", json.dumps(TABLE, indent=1)),
        ("t.csv", 'q,a\n"Hi, ""you""\né",1\nBye,2\n'),
        ("t.csv", 'My quiz;\n\nq;a\n"Hi, ""you""\né";1\n;\nBye;2\n'),
        ("t.tsv", 'q\ta\n"Hi, ""you""\né"\t1\nBye\t2\n'),
    ],
)
def test_each_format_gives_the_same_questions_plain_and_gzipped(name, text, questions, monkeypatch):
    monkeypatch.setattr(textfile, "_PIECE_CHARACTERS", 3)
    Path(name).write_bytes(text.encode())
    Path(name + ".gz").write_bytes(gzip.compress(text.encode("utf-16")))
    found = questions(data={"source": [name, name + ".gz"]}, prompt="{{ q }}")
    assert prompts(found) == [row["q"] for row in TABLE] * 2
    assert [(question.id, question.key.target) for question in found] == list(enumerate("1212"))


def test_parquet_files_by_a_pattern_keep_nested_fields_numbers_and_nulls(questions):
    for part in (1, 0):
        rows = [{"id": f"r{part}", "q": {"stem": "Hi", "hint": None}, "a": [part, 2.5]}]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"part-{part}.parquet")
    found = questions(data={"source": "part-*.parquet"}, prompt="{{ q.stem }}{{ q.hint or '!' }}")
    assert prompts(found) == ["Hi!", "Hi!"]
    assert [(each.id, each.key.target) for each in found] == [("r0", [0, 2.5]), ("r1", [1, 2.5])]
    assert found[1].origin.endswith("part-1.parquet, row 1")


def test_a_torn_file_is_refused_by_name(questions):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(TABLE), "t.parquet")
    Path("t.parquet").write_bytes(Path("t.parquet").read_bytes()[:-20])
    Path("t.jsonl.gz").write_bytes(gzip.compress(json.dumps(TABLE[0]).encode())[:-9])
    for name, kind in (("t.parquet", "Parquet"), ("t.jsonl.gz", "gzip")):
        with pytest.raises(de.InputError, match=f"{name}: this is not a whole {kind} file"):
            questions(data={"source": name})


def test_where_shuffle_and_limit_keep_the_ids_of_the_file(questions):
    def ids(*overrides, **data):
        return [question.id for question in questions(*overrides, data=data)]

    assert ids(where="kind == 'odd'", limit=2) == ids(where="{{ a in [2, 4] }}") == [1, 3]
    shuffled = ids("seed=5", shuffle=True)
    assert sorted(shuffled) == list(range(6)) != shuffled
    assert ids(shuffle=5, limit=3) == shuffled[:3]
    assert ids(shuffle=0) not in (shuffled, list(range(6)))


CELLS = {"label": "1", "keep": "FALSE", "zero": "0", "word": "no"}


@pytest.mark.parametrize(
    "condition", ["label == 1", "1 != label", "label in [0, -1]", "keep == true", "keep", "word and not zero"]
)
def test_a_cell_is_not_mistaken_for_a_number_or_a_boolean(condition):
    for template in (
        RowTemplate.of_condition("key", condition),
        RowTemplate("key", f"{{% if {condition} %}}{{% endif %}}"),
    ):
        with pytest.raises(de.InputError, match=r"is a text, and no number|would count as true"):
            template.value(CELLS)


def test_a_cell_can_be_converted_compared_as_a_text_and_written():
    for condition in ("label | float == 1", "keep == 'FALSE'", "{{ zero != '' }}", "word", "word != 1"):
        assert RowTemplate.of_condition("key", condition).value(CELLS) is True
    assert RowTemplate("key", "{{ zero or '' }}").value(CELLS) == "0"


def test_single_braces_beside_a_field_are_text(questions):
    assert prompts(questions(prompt="{{ a }} {q}", system="Say {a}."))[0] == "Say {a}.\n\n1 {q}"


def test_examples_never_hold_the_question_itself(questions):
    rows = [{"q": q, "a": a} for q, a in ("a1", "a1", "b2", "c3", "d4")]
    found = questions(rows=rows, prompt="{{ q }}:", system="Go.", fewshot={"count": 2, "separator": "|"})
    assert prompts(found)[1:4] == ["Go.\n\nb: 2|c: 3|a:", "Go.\n\na: 1|a: 1|b:", "Go.\n\na: 1|a: 1|c:"]


def test_examples_are_drawn_from_the_seed_and_can_share_the_questions_subject(questions):
    drawn = {prompts(questions(f"seed={seed}", fewshot={"count": 3, "shuffle": True}))[0] for seed in (1, 2, 1)}
    assert len(drawn) == 2
    found = questions(
        prompt="{{ a }}", fewshot={"count": 2, "same": "kind", "answer": "{{ kind[0] }}", "separator": ""}
    )
    assert prompts(found) == ["3e5e1", "4o6o2", "1e5e3", "2o6o4", "1e3e5", "2o4o6"]


def test_examples_can_be_turns_of_a_chat(questions):
    first = questions(chat=True, system="Add.", prompt="{{ q }}", fewshot={"count": 1, "as_turns": True})[0]
    assert [tuple(message.values()) for message in first.records[0]["messages"]] == [
        ("system", "Add."),
        ("user", "What is 1 + 1?"),
        ("assistant", "2"),
        ("user", "What is 0 + 1?"),
    ]


@pytest.mark.parametrize(
    ("target", "index"), [(1, 1), (2.0, 2), ("no", 1), ("2", 2), ("7", 0), (["7", "no"], [0, 1]), (True, 2)]
)
def test_a_target_is_an_index_or_a_choices_text(target, index, questions):
    [question] = questions(rows=[{"q": "", "a": target}], choices=[" 7", " no", " True"])
    assert question.key.target == index


CHOICES = {"choices": "{{ options }}"}
GOOD = {"q": "Hi", "a": "1", "options": ["x", "y"]}


@pytest.mark.parametrize(
    ("change", "task", "words"),
    [
        ({"a": "z"}, CHOICES, r"'z', which is neither an index from 0 to 1 nor among the choices \['x', 'y'\]"),
        ({"a": -1}, CHOICES, "neither an index"),
        ({"options": ["1", "2"]}, CHOICES, "a choice in some rows and an index in others"),
        ({"options": "x, y"}, CHOICES, "must give a list.*fromjson"),
        ({"options": ["", "y"]}, CHOICES, "an empty choice"),
        ({"q": ["a", "b", "c"]}, CHOICES | {"prompt": "{{ q }}"}, "3 prompts, and task.choices 2"),
        ({"q": ["a", "b"]}, {"prompt": "{{ q }}"}, "gives a list"),
        ({"q": None}, {"prompt": "{{ q }}"}, "task.prompt writes a value that is null"),
        ({"a": None}, {}, "task.target is null"),
        ({"a": " "}, {}, "none empty"),
        ({"a": "3,5"}, {"grader": "number"}, "needs one number"),
        ({"a": "("}, {"grader": "regex"}, "not a regular expression"),
        ({"a": "0"}, {"prompt": "{{ 1 // (a | int) }}"}, "task.prompt failed: .*by zero"),
        ({"id": 0.0}, {}, "an earlier record has the id 0 too"),
        ({"id": 0}, {}, "an earlier record has the id 0 too; give other ids in task.data.id"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(change, task, words, questions):
    with pytest.raises(de.InputError, match=rf"rows\.jsonl, line 3: .*{words}"):
        questions(rows=[GOOD, GOOD, GOOD | change], **task)


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({"data": {"source": "absent.csv"}}, "task.data.source: /.*absent.csv is not an existing"),
        ({"data": {"where": "a > 9"}}, "has no rows for which task.data.where holds"),
        ({"data": {"source": "owner/name"}}, "task.data.split: is null"),
        ({"fewshot": {"count": 6}}, "only 5 other rows"),
        ({"fewshot": {"count": 1, "split": "train"}}, "task.fewshot.source: is null.*no split train"),
        ({"fewshot": {"as_turns": True}}, "needs task.chat=true"),
        ({"prompt": "{{ q "}, "task.prompt: is not a valid template"),
        ({"extract": "("}, "task.extract: .*not a regular expression"),
        ({"grader": "number", "occurrence": "first"}, "task.occurrence: .*task.extract, which is null"),
        ({"prompt": "Q: {q}"}, "task.prompt has {q}, which is plain text"),
        ({"target": "{a}"}, "task.target has {a}"),
        ({"fewshot": {"count": 1, "answer": " {a}"}}, "task.fewshot.answer has {a}"),
        ({"data": {"where": "{{ a }} == 1"}}, "task.data.where: must be one expression"),
        ({"data": {"where": "{{ a }} == {{ q }}"}}, "task.data.where: must be one expression"),
        ({"grader": "numbr"}, "did you mean number"),
        ({"choices": ["a", "b"], "samples": 2}, "task.samples: must be 1 with task.choices"),
        ({"grader": "tool_calls"}, "task.tools: is null"),
    ],
)
def test_a_config_that_cannot_work_says_why(task, words, questions):
    with pytest.raises(de.InputError, match=words):
        questions(**task)


def test_paths_are_relative_to_the_file_that_states_them(tmp_path):
    (folder := tmp_path / "project").mkdir()
    task = "{data: {source: [a.csv, 'b*.csv']}, fewshot: {source: c.csv}, prompt: x, target: y}"
    (folder / "e.yaml").write_text(f"defaults: [base, task: evaluate]\ntask: {task}")
    loaded = de.load_config(folder / "e.yaml").task
    assert (*loaded.data.source, loaded.fewshot.source) == tuple(str(folder / n) for n in ("a.csv", "b*.csv", "c.csv"))
