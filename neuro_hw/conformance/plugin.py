"""A pytest plugin: a test that takes the fixture `conform` runs once per conformance case.

    def test_my_backend(conform):
        conform("my-backend")

pytest imports this in every project that has neuro-hw installed, so the cases load on demand.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from neuro_hw.backend import Backend


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "neuro_hw_case" in metafunc.fixturenames:
        from neuro_hw.conformance.suite import CASES

        metafunc.parametrize("neuro_hw_case", CASES.values(), ids=list(CASES))


@pytest.fixture
def conform(neuro_hw_case: Any) -> Callable[..., None]:
    """Call it with a backend's name or a Backend, and any further options of `compile`.

    A wrong answer fails. Any other outcome but "passed" is skipped, with its reason.
    """
    from neuro_hw.conformance.case import check

    def run(backend: str | Backend, **options: Any) -> None:
        outcome = check(neuro_hw_case, backend, **options)
        if outcome.status == "failed":
            pytest.fail(f"{neuro_hw_case.summary}\n{outcome.detail}", pytrace=False)
        if outcome.status != "passed":
            pytest.skip(f"{outcome.status}: {outcome.detail}")

    return run
