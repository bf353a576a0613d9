"""The classes of its section. config.pyi lists them."""

from doppler_engine.config.root import config_class

config_class(__name__, "task.evaluate.json")
