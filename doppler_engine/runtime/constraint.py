"""What a sample's output is held to, and how task=structured describes that."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from doppler_engine.config.tree import to_tree
from doppler_engine.config.views import StructuredConfig, decided
from doppler_engine.errors import InputError, refuse
from doppler_engine.runtime.reasoning import ReasoningRule
from doppler_engine.runtime.setup import Setup
from doppler_engine.text.forms import ChoiceForm, Form, RegexForm
from doppler_engine.text.grammar import Grammar, vocabulary_of
from doppler_engine.text.json_form import JsonForm
from doppler_engine.textfile import read_json_object


@dataclass(frozen=True)
class Constraint:
    """Any number of samples can share one, and those of a batch need not."""

    grammar: Grammar
    max_chars: int
    reasoning: ReasoningRule | None


def constraint_of(setup: Setup, task: StructuredConfig) -> Constraint:
    form = form_of(task)
    vocabulary = vocabulary_of(setup.tokenizer, setup.spec.vocabulary, decided(setup.sampling.stop_token_ids))
    with _blaming_the_form(task):
        grammar = Grammar(form, vocabulary)
    return Constraint(grammar, decided(task.max_output_chars), _reasoning_rule(setup, task))


def form_of(task: StructuredConfig) -> Form:
    """This needs no model."""
    with _blaming_the_form(task):
        if task.regex is not None:
            return RegexForm(task.regex, task.max_whitespace)
        if task.choices is not None:
            return ChoiceForm(task.choices, task.max_whitespace)
        schema = read_json_object(Path(task.schema)) if isinstance(task.schema, str) else to_tree(task.schema)
        return JsonForm(schema, task.max_whitespace)


@contextmanager
def _blaming_the_form(task: StructuredConfig) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        key = next(key for key in ("schema", "regex", "choices") if getattr(task, key) is not None)
        raise refuse(f"task.{key}", str(error)) from error


def _reasoning_rule(setup: Setup, task: StructuredConfig) -> ReasoningRule | None:
    if task.reasoning is None:
        return None
    token_ids = setup.tokenizer.encode(task.reasoning.end, add_special_tokens=False)
    if not token_ids or max(token_ids) >= setup.spec.vocabulary:
        raise refuse("task.reasoning.end", "cannot be written with this model's tokens")
    if stops := set(token_ids) & set(decided(setup.sampling.stop_token_ids)):
        raise refuse("task.reasoning.end", f"holds the stop token {min(stops)}, after which no answer could follow")
    return ReasoningRule(task.reasoning.end, token_ids, task.reasoning.max_tokens)
