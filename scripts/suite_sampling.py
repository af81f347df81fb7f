"""A pytest plugin that picks which cases of someone else's suite run. See outside_suites.py."""

import random
from collections import defaultdict

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", type=int, help="run this many cases, from every test function")
    parser.addoption("--sample-seed", type=int, default=0)
    parser.addoption("--first-cases", type=int, help="run each test function's first cases")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    functions: dict[str, list[pytest.Item]] = defaultdict(list)
    for item in items:
        functions[item.nodeid.partition("[")[0]].append(item)
    if count := config.getoption("--first-cases"):
        items[:] = [item for cases in functions.values() for item in cases[:count]]
    elif count := config.getoption("--sample"):
        chosen = _evenly(list(functions.values()), count, config.getoption("--sample-seed"))
        items[:] = [item for item in items if item in chosen]


def _evenly(functions: list[list[pytest.Item]], count: int, seed: int) -> set[pytest.Item]:
    """A random case of each function, then a second of each that has one, and so on."""
    generator = random.Random(seed)
    ranked = [
        (rank, generator.random(), item)
        for cases in functions
        for rank, item in enumerate(generator.sample(cases, len(cases)))
    ]
    ranked.sort(key=lambda entry: entry[:2])
    return {item for _, _, item in ranked[: max(count, len(functions))]}
