"""Filling a template, with its style and script inside it."""

import base64
import hashlib
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from doppler_engine.experiments.report import values
from doppler_engine.experiments.report.metrics import has_errors
from doppler_engine.experiments.report.samples import SHADE_BOUNDS
from doppler_engine.version import __version__

_TEMPLATES = Path(__file__).with_name("templates")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f]")
_FIRST_CONTROL_PICTURE = 0x2400


def render(template: str, **content: Any) -> str:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "head": values.head,
        "tail": values.tail,
        "value": values.value_text,
        "thousands": _thousands,
    }
    environment.globals |= {"shade_bounds": SHADE_BOUNDS, "version": __version__, "has_errors": has_errors}
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("report.css", "report.js"))
    # Only these two may run, so markup that slipped past the escaping could still do nothing.
    policy = (
        f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; "
        "base-uri 'none'; form-action 'none'"
    )
    return _printable(environment.get_template(template).render(content, style=style, script=script, policy=policy))


def _thousands(count: int) -> str:
    return f"{count:,}"


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _printable(html: str) -> str:
    """Browsers hide control characters, and UTF-8 cannot hold the lone surrogates of an undecodable path."""
    pictured = _CONTROLS.sub(lambda control: chr(_FIRST_CONTROL_PICTURE + ord(control[0])), html)
    return pictured.encode(errors="backslashreplace").decode()
