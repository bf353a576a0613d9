"""Which kind of completion a task's prompts get."""

from collections.abc import Callable
from functools import partial

from doppler_engine.engine.prompts import Prompt
from doppler_engine.engine.sample import Completion
from doppler_engine.loading.resolve import Setup


def completion_maker(setup: Setup) -> Callable[[Prompt, int], Completion]:
    """It takes a prompt and the index of a sample. A task's constraint is checked and compiled here, once."""
    task = setup.config.task
    if task.name != "structured":
        return partial(Completion, setup)
    # Other tasks need not wait for llguidance to load.
    from doppler_engine.engine.structured import ConstrainedCompletion, constraint_of

    return partial(ConstrainedCompletion, setup, constraint=constraint_of(setup, task))
