"""What a served model is called, and the digest of all that its bits depend on."""

import hashlib
import json
from pathlib import PurePath

from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.random_checkpoint import PREFIX
from doppler_engine.artifacts.sources import is_hub_id
from doppler_engine.config.tree import to_tree
from doppler_engine.errors import InputError
from doppler_engine.graph.adaptation import Adaptation
from doppler_engine.runtime.loaded_model import LoadedModel


def base_name(source: str) -> str:
    """Clients are not told where the files lie."""
    return source if is_hub_id(source) else PurePath(source).name


def model_names(base: str, adapters: list[str]) -> dict[str, list[str]]:
    """The adapters that each name stands for. The last name has them all, as a run would."""
    if base in adapters:
        raise InputError(f"an adapter is called {base}, as the model is; rename it, or set server.model_name")
    return {base: [], **{name: [name] for name in adapters}, **({"+".join(adapters): adapters} if adapters else {})}


def model_digest(model: LoadedModel, digests: Digests) -> bytes:
    """Files count by their content, so a copy elsewhere has the same."""
    config, capacity = model.setup.config, model.setup.capacity
    source = config.model.source
    described = {
        "files": sorted(map(digests.of, model.setup.model_files(config.model))),
        "random": [source, config.seed] if source.startswith(PREFIX) else None,
        "quantize": config.model.quantize,
        "cache": [capacity.cache_dtype, capacity.compression],
        "kernels": [to_tree(config.kernels), model.plan.kernel_digests],
        "device": to_tree(model.plan.device),
    }
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).digest()


def fingerprint(model: bytes, adaptation: Adaptation | None) -> str:
    return "fp_" + hashlib.sha256(model + (adaptation.digest if adaptation else b"")).hexdigest()[:16]
