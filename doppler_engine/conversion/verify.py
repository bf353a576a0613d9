"""`doppler verify`: hash every file afresh, and hold it to what is stated of it."""

from dataclasses import dataclass

from doppler_engine.artifacts.digests import Digests
from doppler_engine.artifacts.integrity import Finding, examine
from doppler_engine.artifacts.sources import locate, open_stored
from doppler_engine.config.views import ModelConfig
from doppler_engine.errors import InputError


@dataclass(frozen=True)
class Verification:
    findings: list[Finding]
    faults: list[str]


def verify(model: ModelConfig) -> Verification:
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
    return Verification(findings, faults)
