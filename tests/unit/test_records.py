import pytest

import doppler_engine as de
from doppler_engine.engine.records import PROMPT_RECORD, SCORE_RECORD, TRAINING_RECORD, expected_of
from doppler_engine.tasks.data.records import read_records

TEXT = "${HOME}, ??? é 東京 \u2028 =1+1"


def records(tmp_path, name, content, encoding="utf-8"):
    (tmp_path / name).write_bytes(content.encode(encoding))
    return list(read_records(tmp_path / name, PROMPT_RECORD))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_line_ends_and_blank_lines(encoding, newline, tmp_path):
    def read(name, *lines):
        return records(tmp_path, name, newline.join(lines), encoding)

    assert read("p.txt", TEXT, "", " last ") == [(1, TEXT), (3, " last ")]
    assert read("p.JSONL", "", f'{{"prompt": "{TEXT}"}}', "  ") == [(2, {"prompt": TEXT})]
    assert read("p.csv", "prompt", f'"{TEXT}', 'more"', "", "b") == [
        (2, {"prompt": f"{TEXT}\nmore"}),
        (5, {"prompt": "b"}),
    ]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_csv_as_spreadsheets_save_it(delimiter, tmp_path):
    content = "My prompts|||\nID| Prompt |stream|Topic\n007|Hi|2|x\n|||\n|Bye\n".replace("|", delimiter)
    assert records(tmp_path, "p.csv", content) == [
        (3, {"prompt": "Hi", "id": "007", "stream": 2, "metadata": {"Topic": "x"}}),
        (5, {"prompt": "Bye", "metadata": {"Topic": ""}}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("p.txt", "fine\ncafé", "line 2: this is not UTF-8"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1.*prompt appears twice"),
        ("p.csv", "prompt\nHello, world", "line 2.*quotes"),
        ("p.csv", 'prompt\na\n"never closed\nb', "line 3"),
        ("p.csv", "id,prompt\n1,", "line 2: the prompt is empty"),
        ("p.csv", "prompt,Prompt\na,b", "appears twice"),
        ("p.csv", "question\nHi", "no header with a `prompt` column"),
        ("p.csv", "text,kind\nhello,prompt\nfoo,answer", "no header"),
        ("p.csv", "id,prompt\n1,a\nID,Prompt\n2,b", "line 3: this row repeats the header"),
        ("p.csv", "prompt,adapters\na,b", "line 1: `adapters` is a list"),
        ("p.json", '[{"prompt": "a"},\n{"prompt": ]', "line 2: expected a JSON array"),
        ("p.json", '[{"prompt": "a"} {"prompt": "b"}]', "Expecting a comma"),
        ("p.json", '[{"prompt": "a"},', "expected a JSON array"),
        ("p.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "expected a JSON array"),
        ("p.json", '[{"prompt": "a", "prompt": "b"}]', "prompt appears twice"),
        ("p.xlsx", "", r"\.jsonl, \.csv, \.txt"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(name, content, words, tmp_path):
    with pytest.raises(de.InputError, match=words):
        records(tmp_path, name, content, "latin-1")


def test_a_title_that_is_a_column_name_is_no_header(tmp_path):
    assert records(tmp_path, "p.csv", "Prompt\n\nid;prompt\n1;Hi") == [(4, {"prompt": "Hi", "id": "1"})]
    assert records(tmp_path, "p.csv", "Prompt\nHi\nid;prompt") == [(2, {"prompt": "Hi"}), (3, {"prompt": "id;prompt"})]


def test_joined_files_leave_no_mark_in_a_prompt(tmp_path):
    assert records(tmp_path, "p.txt", "\ufeffa\n\ufeffb") == [(1, "a"), (2, "b")]


def test_a_tsv_file_is_read_as_csv_is(tmp_path):
    assert records(tmp_path, "p.tsv", "id\tprompt\n1\tHi, you") == [(2, {"prompt": "Hi, you", "id": "1"})]


@pytest.mark.parametrize("cells", [['"Hi," he said', '"Go"'], ['"Hi, he said', "b", 'and bye"']])
def test_a_tsv_file_that_does_not_quote_keeps_its_quotes_and_its_rows(cells, tmp_path):
    text = "prompt\tn\n" + "".join(f"{cell}\t1\n" for cell in cells)
    assert [record["prompt"] for _, record in records(tmp_path, "p.tsv", text)] == cells


def test_spaces_after_the_delimiter_count_as_they_do_in_the_header(tmp_path):
    assert records(tmp_path, "p.csv", 'id, prompt\n1, "Hi, there"') == [(2, {"prompt": "Hi, there", "id": "1"})]
    assert records(tmp_path, "p.csv", "id,prompt\n1, Hi") == [(2, {"prompt": " Hi", "id": "1"})]


def test_a_continuation_never_loses_its_leading_space(tmp_path):
    (path := tmp_path / "p.csv").write_text("context,continuation\nBees make, honey")
    assert list(read_records(path, SCORE_RECORD)) == [(2, {"context": "Bees make", "continuation": " honey"})]
    path.write_text("context, continuation\nBees make, honey")
    with pytest.raises(de.InputError, match="leading space"):
        list(read_records(path, SCORE_RECORD))


@pytest.mark.parametrize("odd", [-1, 2**31, 1.5, True, "7"])
def test_one_bad_id_among_many_is_found_and_placed(odd):
    with pytest.raises(de.InputError, match=r"^token_ids\.2 must be an integer"):
        PROMPT_RECORD.checked({"token_ids": [5, 6, odd, 7]})


def test_a_json_file_is_an_array_or_json_lines(tmp_path):
    assert records(tmp_path, "p.json", ' [\n{\n"prompt": "a]"\n},\n"b"\n]\n') == [(2, {"prompt": "a]"}), (5, "b")]
    assert records(tmp_path, "p.json", '{"prompt": "a"}\n{"prompt": "b"}') == [
        (1, {"prompt": "a"}),
        (2, {"prompt": "b"}),
    ]
    assert records(tmp_path, "p.json", "[]") == []
    with pytest.raises(de.InputError, match="holds one JSON object; save its rows as an array"):
        records(tmp_path, "p.json", '{\n "examples": [{"prompt": "a"}]\n}')


@pytest.mark.parametrize(
    ("further", "kept"),
    [
        ({"key": 1, "kwargs": [{"n": None}], "note": None}, {"key": 1, "kwargs": [{"n": None}], "note": None}),
        ({"prompt_id": "x", "metadata": {"a": 2}}, {"a": 2, "prompt_id": "x"}),
        ({"a": 1, "metadata": {"a": 2}}, {"a": 1, "metadata": {"a": 2}}),
        ({"a": 1, "metadata": "own"}, {"a": 1, "metadata": "own"}),
    ],
)
def test_further_fields_become_metadata_and_nulls_are_absent(further, kept):
    record = {"prompt": "Hi", "id": None, "messages": None, "expected": None, **further}
    assert PROMPT_RECORD.checked(record) == {"prompt": "Hi", "metadata": kept}


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"promt": "Hi"}, "did you mean prompt"),
        ({"prompt": "Hi", "adapter": ["a"]}, "did you mean adapters"),
        ({"conversations": [{"from": "human", "value": "Hi"}], "system": "Be brief."}, "system is not a known key"),
        ({"prompt": None}, "exactly one of"),
        ({"prompt": "Hi", "expected": True}, "expected must be"),
        ({"conversations": "Hi"}, "a list of turns"),
        ({"conversations": [{"from": "bing", "value": "Hi"}]}, r"conversations\.0\.from must be one of .*'bing'"),
        ({"conversations": [{"from": "human"}]}, r"conversations\.0\.value must be a text"),
    ],
)
def test_what_would_not_act_as_it_was_meant_to_is_refused(record, words):
    with pytest.raises(de.InputError, match=words):
        PROMPT_RECORD.checked(record)


@pytest.mark.parametrize(("expected", "right"), [(4, "4"), (0, "0"), ([2.5, "two"], "2.5")])
def test_an_expected_number_stands_for_its_text(expected, right):
    answers = expected_of("exact", PROMPT_RECORD.checked({"prompt": "Hi", "expected": expected}))
    assert (answers.matches(right), answers.matches("40")) == (True, False)


def test_sharegpt_turns_are_messages():
    turns = [{"from": "human", "value": "Hi", "weight": None}, {"from": "gpt", "value": "Yes", "weight": 0}]
    assert TRAINING_RECORD.checked({"id": "a", "conversations": turns}) == {
        "id": "a",
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes", "weight": 0}],
    }


def turns(*texts, roles=("user", "assistant", "user", "assistant")):
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@pytest.mark.parametrize(
    ("given", "record"),
    [
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, {"prompt": "Add.\n\n1, 2", "completion": "3"}),
        ({"instruction": "Hi", "input": "", "output": "Yes"}, {"prompt": "Hi", "completion": "Yes"}),
        (
            {"system": "Be brief.", "instruction": "Hi", "output": "Yes"},
            {"messages": turns("Be brief.", "Hi", "Yes", roles=("system", "user", "assistant"))},
        ),
        (
            {"prompt": turns("a", "b", "c"), "completion": turns("a", "b", "c", "d")[3:]},
            {"messages": [turn | {"weight": 0} if turn["content"] == "b" else turn for turn in turns(*"abcd")]},
        ),
        ({"prompt": "a", "messages": turns("a", "b")}, {"messages": turns("a", "b")}),
    ],
)
def test_alpacas_and_trls_layouts_are_training_records(given, record):
    assert TRAINING_RECORD.checked(given) == record


def test_those_layouts_are_prompts_too_and_may_be_a_table(tmp_path):
    assert PROMPT_RECORD.checked({"prompt": turns("Hi")}) == {"messages": turns("Hi")}
    assert PROMPT_RECORD.checked({"instruction": "Hi", "output": "Yes"}) == {
        "prompt": "Hi",
        "metadata": {"output": "Yes"},
    }
    (path := tmp_path / "t.csv").write_text("instruction,input,output\nHi,,Yes\n")
    [(_, row)] = read_records(path, TRAINING_RECORD)
    assert TRAINING_RECORD.checked(row) == {"prompt": "Hi", "completion": "Yes"}
