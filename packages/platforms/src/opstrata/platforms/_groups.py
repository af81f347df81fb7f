"""The size of a process group and this process's place in it, whoever made the group."""


def get_group_size(group: object) -> int:
    """The ranks in `group`: an engine coordinator's `world_size`, or a ProcessGroup's `size()`."""
    return _read(group, "world_size", "size")


def get_group_rank(group: object) -> int:
    """An engine coordinator's `rank_in_group`, or a torch ProcessGroup's `rank()`."""
    return _read(group, "rank_in_group", "rank")


def _read(group: object, attribute: str, method: str) -> int:
    value = getattr(group, attribute, None)
    # A coordinator also has `rank`, as a number: its global rank, which is never the answer.
    if value is None and callable(function := getattr(group, method, None)):
        value = function()
    if not isinstance(value, int) or isinstance(value, bool):
        raise ValueError(
            f"group must be a coordinator with an integer `{attribute}` or a torch ProcessGroup "
            f"with `{method}()`, got {type(group).__name__}"
        )
    return value
