"""What interventions come to on the device: edits of a value's row, and which of them each position gets."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from doppler_engine.arrays import Floats


class EditKind(IntEnum):
    """What becomes of a row x, given a vector v. kernels/intervene.wgsl has the same numbers."""

    MULTIPLY = 1  # x * v
    ADD = 2  # x + v
    PROJECT = 3  # x - dot(x, v) * v
    REPLACE = 4  # v, and x wherever v is NaN


@dataclass(frozen=True, eq=False)
class Edit:
    """Its vector is as wide as all of a token's rows of the value named `site`."""

    site: str
    kind: EditKind
    vector: Floats

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(f"{self.site} {self.kind:d} ".encode() + self.vector.tobytes()).digest()


TokenEdits = tuple[Edit, ...]  # in the order in which they apply


@dataclass(frozen=True, eq=False)
class SequenceEdits:
    prompt: TokenEdits
    generated: TokenEdits
    generated_from: int
    exceptions: dict[int, TokenEdits]  # by position

    def at(self, position: int) -> TokenEdits:
        return self.exceptions.get(position, self.prompt if position < self.generated_from else self.generated)

    def digest(self, positions: range) -> bytes:
        """Empty if none of them is edited, so that a prompt shares its cache with others up to its first edit."""
        if not any(edits := list(map(self.at, positions))):
            return b""
        return hashlib.sha256(repr([[edit.digest for edit in own] for own in edits]).encode()).digest()


class EditSite(NamedTuple):
    """The room that a plan has for editing one value."""

    name: str
    edits: int  # of one token
    varies_by_token: bool  # otherwise a sequence brings one vector for each edit


def covering_sites(sites: Iterable[EditSite]) -> tuple[EditSite, ...]:
    """The least room that serves each of them."""
    found: dict[str, EditSite] = {}
    for site in sites:
        other = found.get(site.name, site)
        found[site.name] = EditSite(
            site.name, max(site.edits, other.edits), site.varies_by_token or other.varies_by_token
        )
    return tuple(sorted(found.values()))
