"""Writes what follows from the schemas, type stubs and the reference page: python -m tests.support.generate"""

from tests.support import config_classes, config_reference


def generated():
    return config_classes.render() | {config_reference.PAGE: config_reference.render()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
