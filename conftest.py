import re
from collections import defaultdict

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as `exhaustive` each test that is under a `sampled` mark and is not in its sample."""
    groups = defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("sampled")
        if mark is not None and not item.get_closest_marker("exhaustive"):
            groups[id(mark), mark.args[0]].append(item)
    for (_, sample), group in groups.items():
        if isinstance(sample, str):
            kept = [item for item in group if re.search(sample, item.name)]
        else:
            kept = [group[index * len(group) // sample] for index in range(sample)]
        for item in group:
            if item not in kept:
                item.add_marker("exhaustive")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
