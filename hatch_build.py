"""Each package's version and dependencies. Its hatch_hook.py is a link to this file.

The version names the commit, as in `0.2.dev20261231093000+g19c7d69a1b`, so pip sees a pin move.
Its local part, after the `+`, is one that no public index can hold. The packages require each other
at exactly that version, so pip can never take a stranger's package of the same name.
"""

import os
import subprocess
from datetime import datetime, timezone
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

_NEXT_RELEASE = "0.2"
# `git archive` fills this in, as for a source archive from a code host. See .gitattributes.
_ARCHIVED_COMMIT = "$Format:%ct %H$"


class Siblings(MetadataHookInterface):
    """Reads `dependencies`, `siblings` and `sibling-extras` from its table in pyproject.toml."""

    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root)
        version = metadata["version"] = version_of(root)

        def requirement(package: str, extra: str = "") -> str:
            # The root points at the folders beside it, so that one `pip install` brings all. A
            # wheel that outlives the checkout must not record those paths.
            folder = root / "packages" / package
            if folder.is_dir() and os.environ.get("OPSTRATA_RELEASE") != "1":
                return f"opstrata-{package}{extra} @ {folder.as_uri()}"
            return f"opstrata-{package}{extra}=={version}"

        siblings = [requirement(package) for package in self.config.get("siblings", [])]
        metadata["dependencies"] = [*siblings, *self.config.get("dependencies", [])]
        if extras := self.config.get("sibling-extras"):
            metadata["optional-dependencies"] = {
                extra: [requirement(package, f"[{extra}]")] for extra, package in extras.items()
            }


def version_of(root: Path) -> str:
    for folder in (root, root.parent.parent):  # An sdist has it, and the root's holds the packages.
        if (folder / "PKG-INFO").is_file() and any(folder.glob("hatch_*.py")):
            return HeaderParser().parsestr((folder / "PKG-INFO").read_text("utf-8"))["Version"]
    commit = _ARCHIVED_COMMIT if _ARCHIVED_COMMIT[0].isdigit() else _checked_out_commit(root)
    if not commit:
        return f"{_NEXT_RELEASE}.dev0+unknown"
    seconds, digest = commit.split()
    date = datetime.fromtimestamp(int(seconds), timezone.utc)
    return f"{_NEXT_RELEASE}.dev{date:%Y%m%d%H%M%S}+g{digest[:10]}"


def _checked_out_commit(root: Path) -> str:
    """Its time and its digest, which a shallow clone has too. Empty outside a repository."""
    command = ["git", "log", "-1", "--no-show-signature", "--format=%ct %H"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
