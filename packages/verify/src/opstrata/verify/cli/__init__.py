"""The commands that this package adds to `opstrata`."""

from opstrata.verify.cli import _compile, _verify

COMMANDS = {"verify": _verify.verify, "compile": _compile.compile_}
