import pytest


@pytest.fixture(autouse=True)
def _simulate(simulator):
    """Every test in this directory runs on the simulator."""
