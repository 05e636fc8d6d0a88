"""Files that Octavo 0.1.0 wrote or accepted; see tests/released/README.md."""

from pathlib import Path

import pytest

RELEASED = Path(__file__).parents[1] / "released"


def approximately(value, tolerance=1e-4):
    """Equal to a JSON value that differs only by rounding in its floats, as CPUs do."""
    if isinstance(value, dict):
        return {key: approximately(item, tolerance) for key, item in value.items()}
    if isinstance(value, list):
        return [approximately(item, tolerance) for item in value]
    if isinstance(value, float):
        return pytest.approx(value, abs=tolerance)
    return value
