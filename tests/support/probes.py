"""Probes as overrides."""

from typing import get_args

from doppler_engine.config.sections import StageName
from tests.support import tiny


def probe(stage, **changes):
    return {"id": stage, "stage": stage, "layers": None, "positions": None, "dims": None, "save": "tensors"} | changes


def probes(*each):
    return "diagnostics.probes=" + str(list(each)).replace("'", "").replace("None", "null")


def stages_of(folder):
    names = {stage.name for stage in tiny.resolved(tiny.config(folder)).graph(256).stages}
    return [name for name in get_args(StageName) if name.replace("attn_scores", "q_rope") in names]
