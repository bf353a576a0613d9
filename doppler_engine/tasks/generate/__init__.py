"""task=generate: complete prompts."""

from doppler_engine.config.root import GENERATING_SECTIONS, TaskSpec
from doppler_engine.tasks.data.records import check_prompts
from doppler_engine.tasks.generate.config import GenerateConfig
from doppler_engine.tasks.outcomes import shared_outcomes

SPEC = TaskSpec(
    config=GenerateConfig,
    schema="task.generate.json",
    sections=GENERATING_SECTIONS,
    task=f"{__name__}.task:GenerateTask",
    outcomes=shared_outcomes,
    paths=("prompts",),
    check_input=check_prompts,
    serves=True,
)
