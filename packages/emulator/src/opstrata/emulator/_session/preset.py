"""`Preset`: what one project needs in order to run on the emulator."""

import ast
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from opstrata.emulator._runtime.allowing import Allowances

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class OpBody:
    """A Python function that is a compiled op's kernel. `schema` starts with the op's name."""

    namespace: str
    schema: str
    key: str
    function: Callable[..., Any]


class Preset:
    """What a project needs in place of its compiled extensions, while a GPU is emulated.

    A preset's file assigns one to the name `preset`. The file is run in each process before the
    emulation starts, so it must not import the project: use `after_import` for that.

    Args:
        extensions: What to stand in for, as in `emulate`.
        absent: Modules that seem not to be installed, with those below them.
        environment: Defaults for environment variables. One that is already set is left alone.
        caches: Environment variables that name a folder for what the project builds or tunes.
            Each names one of the emulator's own, even if it is set, so that no real GPU uses that.
        allow: The faults that are known in the project, as in `emulate`.

    Raises:
        ValueError: For a malformed entry.

    Example:
        >>> preset = Preset(extensions=["acme._C"], allow=["race:_histogram_kernel"])
        >>> @preset.op("_C", "(Tensor! out, Tensor x) -> ()")
        ... def relu(out, x):
        ...     out.copy_(x.clamp(min=0))
    """

    def __init__(
        self,
        *,
        extensions: Iterable[str] = (),
        absent: Iterable[str] = (),
        environment: Mapping[str, str] | None = None,
        caches: Iterable[str] = (),
        allow: Iterable[str] = (),
    ) -> None:
        self.extensions = as_tuple(extensions)
        self.absent = as_tuple(absent)
        self.environment = dict(environment or {})
        self.caches = as_tuple(caches)
        self.allow = as_tuple(allow)
        self._bodies: list[OpBody] = []
        self._hooks: list[tuple[str, Callable[[ModuleType], object]]] = []
        check_extensions(self.extensions)
        Allowances(self.allow)
        for module in self.absent:
            _check_module(module)
        for name, value in self.environment.items():
            if not isinstance(name, str) or not isinstance(value, str):
                raise ValueError(f"the environment holds only strings; got {name!r}: {value!r}")
        for name in self.caches:
            if not isinstance(name, str) or not name.isidentifier():
                raise ValueError(f"a cache is named by its variable, as ACME_CACHE; got {name!r}")

    def op(
        self, namespace: str, schema: str, key: str = "CUDA"
    ) -> Callable[[_Function], _Function]:
        """A decorator that makes a function the kernel of an op, for as long as the emulation runs.

        Args:
            namespace: As in `torch.ops.NAMESPACE`.
            schema: As in "(Tensor! out, Tensor x) -> ()". The op has the function's name, unless
                the schema starts with one, as in "quantize.out(Tensor! out, Tensor x) -> ()".
            key: The dispatch key, such as "CPU" for an op that takes host tensors, or
                "CompositeExplicitAutograd" for one that takes none.

        Raises:
            ValueError: For a schema that torch cannot parse, or an unknown key.
        """
        import torch

        if not isinstance(namespace, str) or not namespace.isidentifier():
            raise ValueError(f"an op's namespace is a name such as '_C'; got {namespace!r}")
        if not hasattr(torch.DispatchKey, key):
            raise ValueError(f"torch has no dispatch key {key!r}")

        def register(function: _Function) -> _Function:
            named = function.__name__ + schema if schema.startswith("(") else schema
            try:
                torch.parse_schema(named)
            except (RuntimeError, IndexError) as error:
                raise ValueError(f"torch cannot parse the schema {named!r}: {error}") from None
            self._bodies.append(OpBody(namespace, named, key, function))
            return function

        return register

    def after_import(self, module: str) -> Callable[[_Function], _Function]:
        """A decorator for a function that is called with the module, once that has been imported.

        If it has been already, the function is called when the emulation starts. What it changes
        is not undone afterwards.
        """
        _check_module(module)

        def register(function: _Function) -> _Function:
            self._hooks.append((module, function))
            return function

        return register


def as_tuple(entries: Iterable[str]) -> tuple[str, ...]:
    """A lone string is one entry."""
    return (entries,) if isinstance(entries, str) else tuple(entries)


def check_extensions(entries: Iterable[object]) -> None:
    for entry in entries:
        if not _is_extension(entry):
            raise ValueError(
                "an extension is named as in vllm._C, torch.ops._C or "
                f"torch.ops._C.supports_fp8=False; got {entry!r}"
            )


def _is_extension(entry: object) -> bool:
    if not isinstance(entry, str):
        return False
    name, has_answer, answer = entry.partition("=")
    if has_answer:
        try:
            ast.literal_eval(answer)
        except (ValueError, SyntaxError):
            return False
    return _is_dotted_name(name) and ("." in name or not has_answer)


def _check_module(name: object) -> None:
    if not isinstance(name, str) or not _is_dotted_name(name):
        raise ValueError(f"a module is named as in acme.kernels; got {name!r}")


def _is_dotted_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))
