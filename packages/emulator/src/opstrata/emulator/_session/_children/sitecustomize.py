"""Python runs this at start-up in the children of an emulated process. See ../process.py."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_hidden_customisation() -> None:
    """This file hides any other of its name."""
    elsewhere = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _run_hidden_customisation()
    with contextlib.suppress(ModuleNotFoundError):  # This may be another environment's Python.
        from opstrata.emulator._session.process import inherit

        inherit()
