import itertools
import json
from statistics import fmean

import pytest

from doppler_engine.tasks.evaluate.graders import grader_named
from doppler_engine.tasks.evaluate.metrics import pass_at


def calls(*pairs):
    return json.dumps([{"name": name, "arguments": arguments} for name, arguments in pairs])


@pytest.mark.parametrize(
    ("grader", "target", "right", "wrong"),
    [
        ("exact", "Paris\n", ["Paris"], ["paris", "Paris."]),
        ("normalized", "the U.S.A.", ["USA", " “usa”!"], ["US", "USA today"]),
        ("normalized", "A", ["a.", "(A)"], ["the", "?", "B"]),
        ("normalized", "-1.5", ["(-1.5)."], ["15", "1.5"]),
        ("contains", "5", ["It is 5.", "(5)", "5, surely"], ["15", "5.5", "2.5", "5,000", "5th"]),
        ("contains", "New York", ["in New\nYork!"], ["New Yorker", "new york"]),
        ("contains", "C++", ["I use C++."], ["ABC++"]),
        ("contains", "東京", ["首都は東京です"], ["京都"]),
        ("regex", "(?i)^y(es)?$", ["Yes", "y"], ["eyes"]),
        ("number", "1234.5", ["1,234.50", "$1,234.5.", "2469/2", "1.2345e3"], ["1.234", "234.5", "1234.51", "none"]),
        ("number", "$5", ["5", "5.00", "3 + 2 = 5", "10-5", "5%"], ["15", "-5", ".5", "5 or 6"]),
        ("number", "-3", ["-3", "is \u22123", "-$3", "$-3", "(-3)"], ["3", "5-3", "-3/0", "9" * 5000]),
        ("number", "1/2", ["0.5", ".5", "2/4"], ["1", "2"]),
        ("tool_calls", calls(("a", {"n": 1}), ("b", {})), [calls(("b", {}), ("a", {"n": 1.0}))], ["[]"]),
        ("tool_calls", calls(("a", {"n": 1})), [calls(("a", {"n": 1}))], [calls(("a", {"n": True}))]),
        pytest.param(
            "math",
            r"\frac{\sqrt{2}}{2}",
            [r"So it is $\boxed{\frac{1}{\sqrt{2}}}$.", r"\sqrt{2}/2"],
            ["2", r"\sqrt{2}", "I do not know"],
            marks=pytest.mark.plugins,
        ),
        pytest.param("math", "1000", ["The answer is 1,000.", "10^3"], ["100"], marks=pytest.mark.plugins),
    ],
)
def test_what_a_grader_takes_for_right(grader, target, right, wrong):
    grader = grader_named(grader)
    grader.check(target)
    assert [answer for answer in right + wrong if grader.score(answer, target)] == right


def test_f1_counts_shared_words():
    assert grader_named("f1").score("The big red red cat", "a red dog") == pytest.approx(2 * (1 / 4 * 1 / 2) / (3 / 4))


@pytest.mark.parametrize(("k", "right"), list(itertools.product([1, 2, 5], [0, 1, 3, 5])))
def test_pass_at_k_is_the_mean_over_all_draws(k, right):
    samples = [True] * right + [False] * (5 - right)
    assert pass_at(k, 5, right) == pytest.approx(fmean(map(any, itertools.combinations(samples, k))))
