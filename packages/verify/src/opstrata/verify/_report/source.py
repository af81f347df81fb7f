"""Write live objects down as Python source: an import where that works, and else their own text."""

import ast
import base64
import builtins
import functools
import inspect
import io
import math
import pickle
import site
import symtable
import sys
import textwrap
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from opstrata.harness.errors import UsageError, in_a_line
from opstrata.verify import _torch

_LINE = 96


def innermost(value: Any) -> Any:
    """The function inside partials, decorators and Triton's wrappers, or else the value itself."""
    while not isinstance(value, type | types.ModuleType):
        if isinstance(value, functools.partial):
            value = value.func
        elif hasattr(value, "__wrapped__"):
            value = value.__wrapped__
        elif callable(getattr(value, "fn", None)) or hasattr(getattr(value, "fn", None), "fn"):
            value = value.fn
        else:
            break
    return value


class SourceWriter:
    """Collects the imports and the definitions that some expressions need.

    Its methods raise UsageError for a value that cannot be written down.
    """

    def __init__(self) -> None:
        self._folders: dict[str, None] = {}
        self._imports: dict[str, None] = {}
        self._statements: list[str] = []
        self._bound: dict[str, Any] = {}

    def text(self, imports: Sequence[str]) -> str:
        """All that must come before the expressions."""
        parts = ["\n".join(dict.fromkeys([*imports, *self._imports])), *self._statements]
        if self._folders:
            parts.insert(0, f"import sys\n\nsys.path += {list(self._folders)!r}")
        return "\n\n\n".join(parts) + "\n"

    def add_import(self, statement: str) -> None:
        self._imports[statement] = None

    def add_statement(self, statement: str) -> None:
        self._statements.append(statement)

    def imports_home_of(self, value: Any) -> bool:
        """Import the module whose import defines this. False if no import does."""
        inner = innermost(value)
        module = self._importable(getattr(inner, "__module__", ""))
        if module is None:
            return False
        # The catalogue's modules are private, and its ops can be named without them.
        if not module.startswith("opstrata.kernels"):
            self.add_import(f"import {module}")
        return "<locals>" not in inner.__qualname__ or module.startswith("opstrata.kernels")

    def define(self, name: str, value: Any) -> str:
        """Bind the value to this name, or to one like it, and return that."""
        while name in self._bound and self._bound[name] is not value:
            name += "_"
        self._bind(name, value)
        return name

    def expression(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, str, bytes):
            return repr(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f"float({str(value)!r})"
        if isinstance(value, torch.dtype):
            return str(value)
        if isinstance(value, _torch.OpOverload):
            return f"torch.ops.{value}"
        if type(value) in (list, tuple):
            members = ", ".join(map(self.expression, value))
            if type(value) is list:
                return f"[{members}]"
            return f"({members},)" if value else "()"
        if type(value) is dict:
            pairs = (f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, functools.partial):
            self.add_import("import functools")
            given = [self.expression(each) for each in (value.func, *value.args)]
            given += [f"{key}={self.expression(each)}" for key, each in value.keywords.items()]
            return f"functools.partial({', '.join(given)})"
        if _is_bound(value):
            return f"{self.expression(value.__self__)}.{value.__name__}"
        if _is_lambda(value):
            return f"({self._text_of(value)})"
        if isinstance(value, types.ModuleType) or hasattr(innermost(value), "__qualname__"):
            return self.define(innermost(value).__name__.rpartition(".")[2], value)
        return self.unpickling(value)

    def _bind(self, name: str, value: Any) -> None:
        if name in self._bound:
            if self._bound[name] is not value:
                raise UsageError(f"cannot write a script: it would need two things called {name}")
            return
        self._bound[name] = value
        inner = innermost(value)
        if isinstance(value, types.ModuleType):
            self._import_as(self._importable(value.__name__) or value.__name__, None, name)
        elif isinstance(value, functools.partial) or _is_bound(value) or _is_unnamed(value):
            self.add_statement(f"{name} = {self.expression(value)}")
        elif (module := self._module_exporting(value)) is not None:
            self._import_as(module, inner.__name__, name)
        else:
            self._copy(name, value)

    def _copy(self, name: str, value: Any) -> None:
        inner = innermost(value)
        self._bound.setdefault(inner.__name__, value)
        self.add_statement(self._text_of(value))
        if name != inner.__name__:
            self.add_statement(f"{name} = {inner.__name__}")

    def _import_as(self, module: str, member: str | None, name: str) -> None:
        statement = f"import {module}" if member is None else f"from {module} import {member}"
        self.add_import(statement if (member or module) == name else f"{statement} as {name}")

    def _module_exporting(self, value: Any) -> str | None:
        """The shortest path from which the value can be imported under its own name."""
        inner = innermost(value)
        home = getattr(inner, "__module__", None) or ""
        parts = home.split(".")
        for count in range(1, len(parts) + 1):
            name = ".".join(parts[:count])
            if getattr(sys.modules.get(name), inner.__name__, None) is value:
                return self._importable(name)
        return None

    def _importable(self, name: str) -> str | None:
        """The name under which another process imports this module, if it can."""
        module = sys.modules.get(name)
        if module is None or name in ("__main__", "__mp_main__"):
            return None
        file = getattr(module, "__file__", None)
        if file is None or name.startswith("opstrata."):
            return name if module.__spec__ is not None or "." in name else None
        path = Path(file).resolve()
        path = path.parent if path.stem == "__init__" else path.with_suffix("")
        parts = name.split(".")
        if list(path.parts[-len(parts) :]) != parts or not all(map(str.isidentifier, parts)):
            parts = [path.name]  # It was loaded by its path, under another name.
        folder = path.parents[len(parts) - 1]
        if not _is_installed(folder):
            self._folders[str(folder)] = None
        return ".".join(parts)

    def _text_of(self, value: Any) -> str:
        """Its definition, once all that this refers to is defined."""
        inner = innermost(value)
        try:
            text = _lambda_source(inner) if _is_lambda(inner) else _definition(inner, value)
        except (OSError, TypeError, SyntaxError) as error:
            raise UsageError(
                f"cannot write a script: the source of {inner.__qualname__} is not at hand "
                f"({in_a_line(error)}); move it into a file"
            ) from None
        scope = _scope_of(inner)
        for name in _free_names(text):
            if name in scope and scope[name] is not getattr(builtins, name, None):
                self._bind(name, scope[name])
        return text

    def unpickling(self, value: Any) -> str:
        """An expression that loads the value whole."""
        buffer = io.BytesIO()
        named: list[Any] = []  # The classes and functions, which a pickle holds by name alone.

        class Pickler(pickle.Pickler):
            """Pickles as usual, and lists in `named` each class and function that it meets."""

            def reducer_override(self, each: Any) -> Any:
                if isinstance(each, type | types.FunctionType):
                    named.append(each)
                return NotImplemented

        pickler = types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
        try:
            torch.save(
                value.detach() if isinstance(value, torch.Tensor) else value, buffer, pickler
            )
        except Exception as error:
            raise UsageError(
                f"cannot write a script: a {type(value).__name__} cannot be saved ({error})"
            ) from None
        for each in named:
            if self._importable(each.__module__) is None:
                self._bind(each.__name__, each)
        self.add_import("import base64")
        self.add_import("import io")
        name = f"SAVED_{sum(each.startswith('SAVED_') for each in self._statements)}"
        lines = textwrap.wrap(base64.b64encode(buffer.getvalue()).decode(), _LINE)
        self.add_statement(f'{name} = """\n' + "\n".join(lines) + '\n"""')
        return f"torch.load(io.BytesIO(base64.b64decode({name})), weights_only=False)"


def _is_lambda(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and value.__code__.co_name == "<lambda>"


def _is_bound(value: Any) -> bool:
    return inspect.ismethod(value) or isinstance(getattr(value, "__self__", None), type)


def _is_unnamed(value: Any) -> bool:
    return _is_lambda(value) or not hasattr(innermost(value), "__qualname__")


def _is_installed(folder: Path) -> bool:
    homes = [*site.getsitepackages(), sys.base_prefix]
    return any(folder.is_relative_to(Path(home).resolve()) for home in homes)


def _definition(inner: Any, value: Any) -> str:
    """Without its decorators if they gave it back as it was, since those only registered it."""
    text = textwrap.dedent(inspect.getsource(inner))
    first_line = ast.parse(text).body[0].lineno
    if inner is value and not isinstance(inner, type):
        text = "".join(text.splitlines(keepends=True)[first_line - 1 :])
    return text.rstrip()


def _lambda_source(function: types.FunctionType) -> str:
    """Of several lambdas on one line, the one with its parameters, names and constants."""
    code = function.__code__
    source = "".join(inspect.findsource(function)[0])
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            text = ast.unparse(node)
            (candidate,) = _inner_code(compile(text, "", "eval"))
            if _outline(candidate) == _outline(code):
                found.add(text)
    if len(found) != 1:
        raise OSError("it is not the only lambda of its kind on its line")
    return found.pop()


def _inner_code(code: types.CodeType) -> list[types.CodeType]:
    return [each for each in code.co_consts if isinstance(each, types.CodeType)]


def _outline(code: types.CodeType) -> tuple[Any, ...]:
    constants = {repr(each) for each in code.co_consts if isinstance(each, int | float | str)}
    return code.co_varnames, {*code.co_names, *code.co_freevars}, constants


def _scope_of(inner: Any) -> dict[str, Any]:
    if isinstance(inner, type):
        return dict(vars(sys.modules[inner.__module__]))
    cells = zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True)
    return {**inner.__globals__, **{name: cell.cell_contents for name, cell in cells}}


def _free_names(text: str) -> Iterator[str]:
    """The names that a definition reads from outside itself."""
    tables = [symtable.symtable(text, "", "exec")]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if symbol.is_referenced() and symbol.is_global():
                yield symbol.get_name()
