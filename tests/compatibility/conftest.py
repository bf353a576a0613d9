import hashlib
import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import tiny

V1 = Path(__file__).with_name("v1")


def digest(config):
    """As schemas/receipt.json defines it."""
    kept = {key: section for key, section in config.items() if key != "output"}
    if isinstance(kept["task"].get("schema"), dict):
        kept["task"] = kept["task"] | {"schema": json.dumps(kept["task"]["schema"])}
    return hashlib.sha256(json.dumps(kept, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@pytest.fixture
def samples():
    """A copy of v1/, as if it had been made here and not in /samples, with the checkpoint that it was made from."""
    root = Path(shutil.copytree(V1, "v1")).absolute()
    tiny.write_checkpoint(root / "model")
    before = json.loads((root / "sweep/sweep.json").read_text())["jobs"]
    for path in (*root.rglob("config.yaml"), *root.rglob("receipt.json"), root / "sweep/sweep.json"):
        old_text = path.read_text(encoding="utf-8")
        path.write_text(old_text.replace("/samples", root.as_posix()), encoding="utf-8")
    after = json.loads((root / "sweep/sweep.json").read_text())["jobs"]
    moved = {digest(old["config"]): digest(new["config"]) for old, new in zip(before, after, strict=True)}
    for path in root.rglob("receipt.json"):
        configs = (base / path.relative_to(root).with_name("config.yaml") for base in (V1, root))
        old, new = (digest(yaml.safe_load(config.read_text(encoding="utf-8"))) for config in configs)
        receipt = json.loads(path.read_text())
        assert receipt["config_sha256"] == old
        requested = moved.get(receipt["requested_sha256"], receipt["requested_sha256"])
        path.write_text(json.dumps(receipt | {"config_sha256": new, "requested_sha256": requested}))
    return root
