"""Prompts files whose grades are known before any model runs, under `task.match=regex`."""

import json
from pathlib import Path


def write_graded(name, grades, question="?"):
    """`grades` has a 1 for each question that any answer gets right. A subject has four questions."""
    records = (
        {
            "id": f"q{number}",
            "prompt": f"{Path(name).stem} {number} {question}",
            "expected": "^" if grade == "1" else "nowhere",
            "metadata": {"subject": f"s{number // 4}"},
        }
        for number, grade in enumerate(grades)
    )
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"task.prompts={name}"
