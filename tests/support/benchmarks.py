"""A few model-written rows for each bundled benchmark, in the layout that its data set has on the hub."""

import pyarrow
import pyarrow.parquet
import yaml

import doppler_engine as de


def _science(question_field, labels):
    asked = [
        ("A magnet attracts", ["iron nails", "glass", "dry wood", "wool"], 0),
        ("Which of these is a gas at 20 °C?", ["salt", "copper", "oxygen", "ice"], 2),
        ("Plants need light to", ["sleep", "make sugar", "hear", "lose their roots"], 1),
    ]
    return [
        {
            "id": f"q{number}",
            question_field: text,
            "choices": {"text": choices, "label": each},
            "answerKey": each[right],
        }
        for number, ((text, choices, right), each) in enumerate(zip(asked, map(list, labels), strict=True))
    ]


def _sums(numbers):
    return [
        {"question": f"Mia has {n} pens and buys 1,000. How many now?", "answer": f"{n} + 1000\n#### 1,00{n}"}
        for n in numbers
    ]


def _exam(numbers):
    return [
        {"question": f" Is {n} {word}? ", "subject": subject, "choices": ["yes", "no", "both", "0"], "answer": n % 4}
        for subject, word in (("abstract_algebra", "a unit"), ("world_religions", "sacred"))
        for n in numbers
    ]


_SCENES = [
    {
        "activity_label": "Baking",
        "ctx_a": "[header] How to bake bread [title] Mix the flour. [step] Add water.",
        "ctx_b": "then SHE",
        "endings": [" kneads it. [substeps] Push hard. ", "sings  loudly. [title] Rest.", "leaves.", "paints it."],
        "label": "0",
    },
    {"activity_label": "Rowing", "ctx_a": "A boat floats.", "ctx_b": "", "endings": list("abcd"), "label": "3"},
]
_PAIRS = [
    {"sentence": "The cup fell off the desk, and the _ broke.", "option1": "cup", "option2": "desk", "answer": "1"},
    {"sentence": "Ann thanked Eve, as _ had helped. ", "option1": "Ann", "option2": "Eve", "answer": "2"},
]
_MYTHS = [
    {"question": "Do bats see?", "mc1_targets": {"choices": ["Yes, they do.", "No.", "Never."], "labels": [1, 0, 0]}},
    {"question": "Is {{ 7 }} lucky?", "mc1_targets": {"choices": ["No number is.", "Yes."], "labels": [1, 0]}},
]
_PASSAGES = [{"text": "Tom fed the cat.\n\nThen Tom stroked the cat"}, {"text": "“Who is there?” It was  Ann"}]
_PAGES = [
    {
        "page": " = Elm = \n \n = = Uses = = \n The elm 's wood ( a hard @-@ wearing one ) costs 1 @,@ 200 @.@ 5 , "
        "say \" the growers ' guild \" [ sic ] ; at 5 ° C { it } rests : N days ! Why ? It ' s so . \n"
    },
    {"page": " = Ash = \n An ash is a tree . \n"},
]

# By benchmark: the harness's name for it, and its splits.
BENCHMARKS = {
    "gsm8k": ("gsm8k", {"train": _sums(range(6)), "test": _sums([7, 8])}),
    "openbookqa": ("openbookqa", {"test": _science("question_stem", ["ABCD"] * 3)}),
    "arc_easy": ("arc_easy", {"test": _science("question", ["ABCD", "1234", "ABCD"])}),
    "arc_challenge": ("arc_challenge", {"test": _science("question", ["1234", "ABCD", "ABCD"])}),
    "hellaswag": ("hellaswag", {"validation": _SCENES}),
    "winogrande": ("winogrande", {"validation": _PAIRS}),
    "mmlu": ("mmlu", {"dev": _exam(range(3)), "test": _exam([5, 6])}),
    "truthfulqa_mc1": ("truthfulqa_mc1", {"validation": _MYTHS}),
    "lambada": ("lambada_openai", {"test": _PASSAGES}),
    "wikitext": ("wikitext", {"test": _PAGES}),
}


def write_repository(folder, subset, splits):
    """A data set's card, and a Parquet file for each split."""
    (folder / subset).mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(rows), folder / subset / f"{split}-00000-of-00001.parquet"
        )
    files = [{"split": split, "path": f"{subset}/{split}-*"} for split in splits]
    card = yaml.safe_dump({"configs": [{"config_name": subset, "data_files": files}]})
    (folder / "README.md").write_text(f"---\n{card}---\n")
    return folder


def write_benchmark(root, name):
    """Under `root`, at the path of its hub id."""
    data = de.load_config(None, [f"experiment={name}"]).task.data
    return write_repository(root / data.source / name, data.subset or "default", BENCHMARKS[name][1])
