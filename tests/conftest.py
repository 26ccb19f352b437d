import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the full-size checks too")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: takes minutes; runs only with --thorough")


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not item.config.getoption("--thorough"):
        pytest.skip("a full-size check; pass --thorough")


@pytest.fixture(scope="session")
def thorough(request):
    """Whether random tests should run their full number of examples."""
    return request.config.getoption("--thorough")


@pytest.fixture(scope="session")
def data():
    """The folder of third-party recordings and models."""
    folder = os.environ.get("NEURO_HW_DATA")
    if not folder:
        pytest.skip("needs third-party recordings; set NEURO_HW_DATA to their folder")
    return Path(folder)
