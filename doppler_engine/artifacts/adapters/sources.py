"""Opening an adapter's `source`: a PEFT folder, a Doppler manifest or a hub id."""

from pathlib import Path

from doppler_engine.artifacts.adapters import doppler, peft
from doppler_engine.artifacts.adapters.adapter import AdapterTemplate, LoraAdapter
from doppler_engine.artifacts.checkpoint import stated_template
from doppler_engine.artifacts.folder import Folder, HubFolder
from doppler_engine.artifacts.manifest import inside_name
from doppler_engine.errors import ConfigError, InputError
from doppler_engine.textfile import read_json_object, read_text

# Where task=train leaves its result. Such an adapter is named after its run.
TRAINED_FOLDER = "adapter"
_MANIFEST = "manifest.json"
_TEMPLATE, _TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"


def open_adapter(source: str) -> LoraAdapter:
    """Loads the whole adapter into memory, so later changes to its files have no effect."""
    try:
        folder, file = _locate(source)
        described = folder.file(file)
        settings = read_json_object(described)
        if file == peft.CONFIG:
            updates, weights = peft.read_updates(folder, settings)
            name, base = _folder_name(folder), settings.get("base_model_name_or_path")
            return LoraAdapter(name, folder.source, base, updates, (described, weights), _template(folder))
        updates, beside = doppler.read_updates(folder, settings)
        files = (described, beside) if beside else (described,)
        return LoraAdapter(settings["id"], folder.source, settings["baseModel"], updates, files)
    except ConfigError as error:  # the hub's faults are worded for the `model` section
        raise InputError(f"adapter {source}: {error.faults[0].problem}") from error
    except InputError as error:
        raise InputError(f"adapter {source}: {error}") from error


def pinned_source(source: str) -> str:
    """The source, with a hub id pinned to the commit that it names now."""
    return source if Path(source).is_absolute() else _on_hub(source).source


def _locate(source: str) -> tuple[Folder, str]:
    """The folder, and the file there that describes the adapter."""
    if (path := Path(source)).is_absolute() and not path.is_dir():
        if path.suffix != ".json" or not path.is_file():
            raise InputError(
                "it is neither a folder nor a manifest's .json file" if path.exists() else "it does not exist"
            )
        return Folder(source, None, path.parent), path.name
    folder = Folder(source, None, path) if path.is_absolute() else _on_hub(source)
    if file := next((name for name in (peft.CONFIG, _MANIFEST) if folder.has(name)), None):
        return folder, file
    advice = f"; give its folder {TRAINED_FOLDER}" if folder.has(f"{TRAINED_FOLDER}/{peft.CONFIG}") else ""
    raise InputError(f"it has no {peft.CONFIG} and no {_MANIFEST}{advice}")


def _template(folder: Folder) -> AdapterTemplate | None:
    if folder.has(_TEMPLATE):
        return AdapterTemplate(file := folder.file(_TEMPLATE), read_text(file))
    if not folder.has(_TOKENIZER_CONFIG):
        return None
    source = stated_template(read_json_object(file := folder.file(_TOKENIZER_CONFIG)))
    return None if source is None else AdapterTemplate(file, source)


def _on_hub(source: str) -> Folder:
    place, _, revision = source.partition("@")
    parts = place.rstrip("/").split("/")
    below = inside_name("/".join(parts[2:]), "it") if parts[2:] else ""
    names = [peft.CONFIG, peft.WEIGHTS, _MANIFEST, _TEMPLATE, _TOKENIZER_CONFIG]
    folder = HubFolder(source, "/".join(parts[:2]), below, revision or "main", names)
    folder.source = f"{place}@{folder.commit}"
    return folder


def _folder_name(folder: Folder) -> str:
    if folder.commit:
        return folder.source.partition("@")[0]
    return folder.path.parent.name if folder.path.name == TRAINED_FOLDER else folder.path.name
