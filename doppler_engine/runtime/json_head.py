"""The settings that task=structured may leave to a checkpoint's `structured_json_head`."""

from collections.abc import Iterator

from doppler_engine.artifacts.checkpoint import Checkpoint
from doppler_engine.config.load import stored_config
from doppler_engine.config.root import InferenceConfig
from doppler_engine.config.tree import to_tree
from doppler_engine.errors import ConfigError, Fault

_HEAD = "structured_json_head"
_KEYS = (("sampling", "max_tokens"), ("sampling", "temperature"), ("task", "max_output_chars"))


def left_to_json_head(config: InferenceConfig, checkpoint: Checkpoint) -> Iterator[tuple[str, str, int | float, str]]:
    """The section, name, value and reason of each such setting that is `auto`."""
    tree = to_tree(config)
    left = [(section, name) for section, name in _KEYS if tree.get(section, {}).get(name) == "auto"]
    if not left:
        return
    head = checkpoint.json("generation_config.json").get(_HEAD)
    faults = []
    for section, name in left:
        tree[section][name] = value = head.get(name) if isinstance(head, dict) else None
        if value in (None, "auto"):
            problem = f"is auto, but {checkpoint.source} has no {_HEAD}.{name} in its generation config; give a number"
            faults.append(Fault(f"{section}.{name}", problem))
    if faults:
        raise ConfigError(faults)
    try:
        filled = stored_config(tree)
    except ConfigError as error:
        raise ConfigError(error.faults, f"The {_HEAD} of {checkpoint.source} gave the `auto` values.") from error
    for section, name in left:
        yield section, name, getattr(getattr(filled, section), name), f"the checkpoint's {_HEAD}"
