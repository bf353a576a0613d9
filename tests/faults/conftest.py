import pytest

import doppler_engine as de
from doppler_engine.loading import conformance
from tests.energy import support as energy
from tests.support import networks, tiny, training
from tests.support.adapters import using, write_peft
from tests.support.networks import ensemble, expert, lone

PROMPTS = ["one", "two", "three"]
SAMPLED = ("sampling.temperature=1.0", "sampling.max_tokens=3")
TUNING = ["task=tune", "task.prompt_tokens=[8]", "task.sequences=[1]", "task.context=8", "task.repeats=1"]


@pytest.fixture
def small_run(checkpoints):
    """The config of a short run of some kind, with further overrides."""
    folder = checkpoints("plain")

    def generate(*changes):
        return tiny.config(folder, tiny.write_records(PROMPTS), *SAMPLED, *changes)

    def network(*changes):
        task = {"experts": [expert("a")], "ensembles": [ensemble("e", "aa")], "network": lone("e")}
        return networks.config(folder, "network", PROMPTS[:2], *SAMPLED, *changes, **task)

    def evolve(*changes):
        records = [{"prompt": "one", "expected": "a"}]
        sizes = [f"task.search.{each}" for each in ("population=3", "generations=2", "elites=1", "tournament=2")]
        experts = [expert("a"), expert("b", template="Q: {input}")]
        return networks.config(folder, "evolve", records, *SAMPLED, *sizes, *changes, experts=experts)

    def tune(*changes):
        lists = ["task.numpy={row_tile:[1],tile_tokens:[]}"]
        return de.load_config(None, [*tiny.overrides(folder), *TUNING, *lists, "sampling.max_tokens=3", *changes])

    kinds = {
        "generate": generate,
        "adapter": lambda *changes: generate(using(write_peft("lora")), *changes),
        "draft": lambda *changes: generate("speculative=draft", f"speculative.draft.source='{folder}'", *changes),
        "trace": lambda *changes: generate("diagnostics=trace", *changes),
        "score": lambda *changes: tiny.score_config(folder, tiny.write_records([{"text": "ab"}] * 3), *changes),
        "train": lambda *changes: training.config(folder, "task.epochs=1", "task.checkpoint_every=1", *changes),
        "energy": lambda *changes: energy.config("backend=numpy", "loop.max_steps=3", "loop.min_steps=0", *changes),
        "network": network,
        "evolve": evolve,
        "tune": tune,
    }
    return lambda kind, *changes: kinds[kind](*changes)


@pytest.fixture(autouse=True)
def _known_device(monkeypatch):
    """A device's first run tests it, which would shift the calls that these tests count."""
    monkeypatch.setattr(conformance, "_remembered", lambda config, device: True)
