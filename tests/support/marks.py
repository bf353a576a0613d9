"""Cases that the README's test command leaves out."""

import pytest


def thorough(*values, when=True, id=None):
    return pytest.param(*values, marks=[pytest.mark.thorough] * when, id=id)


def hardware(*values):
    return pytest.param(*values, marks=pytest.mark.hardware)
