"""What is released keeps working, so a change to any public name must be a deliberate one.

After adding something, run this file as a script to rewrite the snapshot. A line may only be
replaced by one that accepts every call the old one did.
"""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import pytest
import typer

from opstrata.emulator.__main__ import _parser as emulator_parser
from opstrata.emulator.pytest_plugin import pytest_addoption
from opstrata.harness.command import build_app

SNAPSHOT = Path(__file__).with_name("public_interface.txt")
MODULES = [
    "platforms",
    "platforms.vllm",
    "platforms.sglang",
    "platforms.tokenspeed",
    "signatures",
    "core",
    "kernels",
    "bench",
    "emulator",
    "verify",
    "verify.pytest_plugin",
]


def parameters(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("opstrata")]
    names = {n for base in ours for n in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(cls, name, None)
        if isinstance(member, enum.Enum):
            yield f"{name} = {member.value}"
        else:
            yield name + (parameters(member) if inspect.isroutine(member) else "")


def interface():
    for module in (importlib.import_module(f"opstrata.{name}") for name in MODULES):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                own = dataclasses.is_dataclass(value) or "__init__" in vars(value)
                yield path + (parameters(value.__init__) if own else "")
                yield from (f"{path}.{member}" for member in members(value))
            else:
                yield path + (parameters(value) if inspect.isfunction(value) else "")
    for name, command in sorted(typer.main.get_command(build_app()).commands.items()):
        flags = [flag for p in command.params if not getattr(p, "hidden", False) for flag in p.opts]
        yield from (f"opstrata {name} {flag}" for flag in flags)
    for action in emulator_parser()._actions:
        yield from (f"python -m opstrata.emulator {flag}" for flag in action.option_strings)
    options = pytest.Parser(_ispytest=True)
    pytest_addoption(options)
    yield from (f"pytest {option.names()[0]}" for option in options.getgroup("emulator").options)


def test_the_public_interface_is_the_snapshot():
    assert list(interface()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(interface()) + "\n")
