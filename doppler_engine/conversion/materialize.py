"""`doppler manifest`: a direct-source manifest beside the files, which stay as they are."""

from dataclasses import replace
from pathlib import Path

from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.integrity import examine
from doppler_engine.artifacts.rdrr.document import MANIFEST, read_document
from doppler_engine.artifacts.rdrr.writing import document_text
from doppler_engine.artifacts.sources import is_hub_id, locate, open_stored
from doppler_engine.config.views import ModelConfig
from doppler_engine.conversion.description import describe_model
from doppler_engine.errors import InputError
from doppler_engine.storage import write_text


def materialize(model: ModelConfig) -> Path:
    if is_hub_id(model.source):
        raise InputError(f"{model.source} is not here; for a hub model, first run `hf download ID --local-dir FOLDER`")
    folder, file = locate(model)
    if (path := folder.path / MANIFEST).exists():
        # Nothing else says where an RDRR artifact's tensors lie, so deleting its manifest would lose the model.
        if (stored := read_document(folder)) and stored.manifest.kind == "rdrr":
            raise InputError(f"{folder.path} is an RDRR artifact, which has its manifest; `doppler verify` checks it")
        raise InputError(f"{path} exists; `doppler verify` checks it, and you can delete it to make a new one")
    digests = Digests(afresh=True)
    checkpoint = open_stored(folder, file, digests)
    manifest = checkpoint.manifest
    for listed in manifest.files:
        folder.refuse_link_out(listed.name)
    described = describe_model(model, checkpoint, [file.name for file in manifest.auxiliary])
    files = []
    for listed, digest, fault in examine(folder, manifest.files, digests):
        if fault:
            raise InputError(fault)
        files.append(listed._replace(size=(folder.path / listed.name).stat().st_size, digest=digest))
    count = len(manifest.weights)
    write_text(
        path, document_text(replace(manifest, weights=(*files[:count],), auxiliary=(*files[count:],)), described)
    )
    return path
