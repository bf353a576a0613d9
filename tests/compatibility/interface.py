"""What programs rely on, as lists that a later release may only add to."""

import dataclasses
import inspect
from unittest import mock

import doppler_engine as de
from doppler_engine.bundled import CONF
from doppler_engine.cli.main import _parsers
from doppler_engine.config.compose import BASE, choices
from doppler_engine.server.app import Api


def _parameters(function):
    """A new one must come last, with a default."""
    found = inspect.signature(function).parameters.values()
    required = sum(each.default is each.empty for each in found)
    return [f"{required} required", *(f"{place}: {each.name}" for place, each in enumerate(found))]


def _python():
    found = {"doppler_engine": de.__all__}
    for name in de.__all__:
        if inspect.isfunction(value := getattr(de, name)):
            found[name] = _parameters(value)
        elif inspect.isclass(value):
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            members = [member for member in vars(value) if member.islower() and not member.startswith("_")]
            bases = [f"is {base.__name__}" for base in value.__mro__[1:] if base.__name__ in de.__all__]
            found[name] = [*fields, *members, *bases]
    for name, method in inspect.getmembers(de.Engine, inspect.isfunction):
        if name.endswith("__") or not name.startswith("_"):
            found[f"Engine.{name}"] = _parameters(method)
    return found


def _commands():
    def arguments(parser):
        places = [action.metavar for action in parser._get_positional_actions()]
        flags = [flag + " (required)" * action.required for action in parser._actions for flag in action.option_strings]
        return [*(f"{place}: {name}" for place, name in enumerate(places)), *flags]

    return {f"doppler {name}": arguments(parser) for name, parser in _parsers()[1].items()}


def _routes():
    with mock.patch("doppler_engine.server.app.Spelling"), mock.patch("doppler_engine.server.app.Metrics"):
        app = Api(*(mock.Mock() for _ in range(4))).app
    return [f"{method} {route.path}" for route in app.routes for method in route.methods]


def interface():
    groups = [path.name for path in sorted(CONF.iterdir()) if path.name not in ("families", "gguf") and path.is_dir()]
    return {
        **_python(),
        **_commands(),
        "routes": _routes(),
        **{f"{group}=": choices(group, BASE) for group in groups},
    }
