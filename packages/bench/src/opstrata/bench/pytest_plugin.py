"""Make an op's kernels into pytest tests, one for each kernel and dtype.

    from opstrata.bench.pytest_plugin import kernel_tests

    test_rms_norm = kernel_tests(rms_norm)

pytest loads this module in every run, so it imports torch only once `kernel_tests` is called.
"""

from collections.abc import Callable
from typing import Any

import pytest

__all__ = ["kernel_tests"]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opstrata")
    group.addoption("--opstrata-device", help="Verify kernels here. Default: the accelerator.")
    group.addoption("--opstrata-seed", type=int, default=42, help="Seed of the inputs.")


def kernel_tests(op: Any, kernel: str | None = None, *, example: Any = None) -> Callable[..., None]:
    """A test function, to be given a name that starts with `test`. Arguments are as `verify`'s.

    A kernel that could run on no case is skipped, with the reason.
    """
    from opstrata.bench._verify._api import kernels_and_dtypes, verify

    claims = kernels_and_dtypes(op, kernel, example)
    ids = [f"{name or 'overload'}-{str(dtype).removeprefix('torch.')}" for name, dtype in claims]

    def test(name: str | None, dtype: Any, pytestconfig: pytest.Config) -> None:
        # The options are absent where the plugin is imported but not installed.
        device = pytestconfig.getoption("--opstrata-device", None)
        seed = pytestconfig.getoption("--opstrata-seed", 42)
        report = verify(op, name, example=example, device=device, dtype=dtype, seed=seed)
        if report.failures:
            pytest.fail(str(report), pytrace=False)
        if report.not_checked:
            pytest.skip(str(report.results[0]))

    parametrized: Callable[..., None] = pytest.mark.parametrize(("name", "dtype"), claims, ids=ids)(
        test
    )
    return parametrized
