"""`doppler manifest`, which records the digests of a checkpoint's files, and `doppler verify`, which checks them."""

from dataclasses import replace
from pathlib import Path

from doppler_engine.artifacts.digests import Digests, Finding, examine
from doppler_engine.artifacts.rdrr.document import MANIFEST, read_document
from doppler_engine.artifacts.rdrr.writing import document_text
from doppler_engine.artifacts.sources import is_hub_id, locate, open_stored
from doppler_engine.config.sections import ModelConfig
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


def verify(model: ModelConfig) -> tuple[list[Finding], list[str]]:
    """What was found of each file, and all faults."""
    checkpoint = open_stored(*locate(model), None)
    folder, stored = checkpoint.folder, checkpoint.stored
    # A stored manifest lists the files even if their own headers can no longer be read.
    files = (*(stored.manifest if stored else checkpoint.manifest).weights, *checkpoint.auxiliary_files())
    folder.fetch([file.name for file in files])
    for file in stored.manifest.files if stored else ():
        folder.refuse_link_out(file.name)
    findings = examine(folder, files, Digests(afresh=True))
    faults = [finding.fault for finding in findings if finding.fault]
    faults += [*(stored.faults if stored else ()), *checkpoint.unlisted(files)]
    try:
        if not faults:
            checkpoint.stored_tensors()
    except InputError as error:
        faults.append(str(error))
    if stored and not faults:
        listed, found = stored.manifest.tensors, checkpoint.manifest.tensors
        faults += [
            f"{model.source}: {name} does not lie where the manifest says"
            for name, entry in listed.items()
            if name not in found or found[name].spans != entry.spans
        ]
    return findings, faults
