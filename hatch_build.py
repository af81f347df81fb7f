"""Dependencies of the `opstrata` metapackage, which holds no code.

From a checkout or a git URL it points at the folders beside it, so that one `pip install` brings
everything. A wheel that outlives the checkout must not record those paths: `OPSTRATA_RELEASE=1`
gives it version pins instead.
"""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface

PACKAGES = ("platforms", "kernel-signatures", "core-ops", "emulator", "verify", "kernels", "bench")
EXTRAS = {"nvml": "platforms", "transformers": "kernels", "plots": "bench"}


class Siblings(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        def requirement(package: str, extra: str = "") -> str:
            if os.environ.get("OPSTRATA_RELEASE") == "1":
                return f"opstrata-{package}{extra}=={metadata['version']}"
            return f"opstrata-{package}{extra} @ {Path(self.root, 'packages', package).as_uri()}"

        metadata["dependencies"] = [requirement(package) for package in PACKAGES]
        metadata["optional-dependencies"] = {
            extra: [requirement(package, f"[{extra}]")] for extra, package in EXTRAS.items()
        }
