"""Make kernels into pytest tests, one for each kernel and dtype.

    from opstrata.verify.pytest_plugin import kernel_tests

    test_softmax = kernel_tests(softmax, example=(x,), reference=lambda x: x.softmax(-1))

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


def kernel_tests(
    op: Any,
    kernel: str | None = None,
    *,
    example: Any = None,
    reference: Callable[..., Any] | None = None,
    assume: Any = (),
    strict: bool = False,
    quick: bool = False,
) -> Callable[..., None]:
    """A test function, to be given a name that starts with `test`. Arguments are as `verify`'s.

    A kernel that could not be checked is skipped, with the reason.

    Raises:
        ValueError: If the arguments do not fit together.

    Example:
        >>> test_norm = kernel_tests(norm, example=(x, weight), reference=torch_norm)
    """
    import torch

    from opstrata.harness.text import dtype_name
    from opstrata.verify._api import bound_example, verify
    from opstrata.verify._running.job import Job, kernels_of
    from opstrata.verify._subject import subject_of

    subject = subject_of(op, example, reference)
    arguments = None if example is None else bound_example(subject, example)
    claims = {}
    for each in kernels_of(subject, [] if kernel is None else [kernel]):
        job = Job(subject, each, torch.device("cpu"), example=arguments)
        for variant in job.variants():
            name = f"{job.kernel_name}-{dtype_name(variant.dtype)}"
            claims[name] = None if each is None else each.name, variant.dtype

    @pytest.mark.parametrize(("name", "dtype"), list(claims.values()), ids=list(claims))
    def test(name: str | None, dtype: Any, pytestconfig: pytest.Config) -> None:
        report = verify(
            op,
            name,
            example=example,
            reference=reference,
            assume=assume,
            strict=strict,
            quick=quick,
            dtype=dtype,
            # The options are absent where the plugin is imported but not installed.
            device=pytestconfig.getoption("--opstrata-device", None),
            seed=pytestconfig.getoption("--opstrata-seed", 42),
            progress=False,
        )
        if report.failures:
            pytest.fail(str(report), pytrace=False)
        if not report.ok:
            pytest.skip(report.conclusion)

    parametrized: Callable[..., None] = test
    return parametrized
