"""task=structured: complete prompts in a form that is enforced token by token."""

from collections.abc import Iterator

from doppler_engine.config.checks import Fields
from doppler_engine.config.root import GENERATING_SECTIONS, TaskSpec, shared_fields
from doppler_engine.errors import Fault
from doppler_engine.tasks.data.records import check_prompts
from doppler_engine.tasks.outcomes import shared_outcomes
from doppler_engine.tasks.structured.config import StructuredConfig


def _check_input(task: StructuredConfig, open_run: object) -> None:
    from doppler_engine.engine.structured import OutputFormat

    check_prompts(task, open_run)
    shared_fields(OutputFormat, task).form()


def _one_form_decides_the_end(fields: Fields) -> Iterator[Fault]:
    given = [key for key in ("task.schema", "task.regex", "task.choices") if fields[key] is not None]
    if not given:
        yield Fault("task.schema", "is null, as are task.regex and task.choices; give one of the three")
    yield from (Fault(key, f"cannot go with {given[0]}; set one of them to null") for key in given[1:])
    if fields["sampling.stop"]:
        yield Fault("sampling.stop", "must be [] with task=structured: a stop text would end an output half-way")


def _reasoning_leaves_room(fields: Fields) -> Iterator[Fault]:
    reasoning, total = fields["task.reasoning"] and fields["task.reasoning.max_tokens"], fields["sampling.max_tokens"]
    if reasoning is not None and total != "auto" and reasoning >= total:
        yield Fault("task.reasoning.max_tokens", f"leaves none of sampling.max_tokens={total} for the answer")


SPEC = TaskSpec(
    config=StructuredConfig,
    schema="task.structured.json",
    sections=GENERATING_SECTIONS,
    task=f"{__name__}.task:StructuredTask",
    outcomes=shared_outcomes,
    paths=("prompts", "schema"),
    checks=(_one_form_decides_the_end, _reasoning_leaves_room),
    check_input=_check_input,
    serves=True,
    constrains=True,
)
