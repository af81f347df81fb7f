"""Which `CustomOp` classes run their platform's method: `all`, `none`, `+name` and `-name`."""

import os
from collections.abc import Iterable

VARIABLE = "OPSTRATA_CUSTOM_OPS"


# Whether the classes that are not named are enabled, and whether each named one is.
Config = tuple[bool, dict[str, bool]]
_configured: list[Config] = []


def configure_custom_ops(spec: str | Iterable[str] | None) -> None:
    """Enable and disable `CustomOp` classes, for modules that are built later.

    Args:
        spec: Such as "all,-rms_norm" or `["none", "+rms_norm"]`. None returns to
            `OPSTRATA_CUSTOM_OPS`, and without that to "all".

    Raises:
        ValueError: If it is malformed.
    """
    _configured[:] = [] if spec is None else [_parse(spec, "configure_custom_ops")]


def current_config() -> Config:
    return _configured[0] if _configured else _parse(os.environ.get(VARIABLE, ""), VARIABLE)


def _parse(spec: str | Iterable[str], source: str) -> Config:
    text = spec if isinstance(spec, str) else ",".join(spec)
    items = [item.strip() for item in text.split(",") if item.strip()]
    if "all" in items and "none" in items:
        raise ValueError(f"{source}: {text!r} has both 'all' and 'none'; keep one")
    by_name: dict[str, bool] = {}
    for item in items:
        if item in ("all", "none"):
            continue
        name, enabled = item[1:].strip(), item[0] == "+"
        if item[0] not in "+-" or not name:
            raise ValueError(f"{source}: {item!r} is not 'all', 'none', '+name' or '-name'")
        if by_name.setdefault(name, enabled) != enabled:
            raise ValueError(f"{source}: {text!r} both enables and disables {name!r}; keep one")
    return "none" not in items, by_name
