"""Connect the ranks to each other, as their default group is made."""

from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import PrefixStore

from opstrata.emulator._distributed.groups import add_world
from opstrata.emulator._distributed.transport.carrier import Carrier
from opstrata.emulator._distributed.transport.wire import Wire
from opstrata.emulator._distributed.world import World


def with_world(make_group: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call `_new_process_group_helper` for the default group.

    Each rank leaves its address before gloo connects them. So afterwards the store has this run's
    addresses, and lacks one only if that rank is not emulated. Then there is no world.
    """
    rank, size, timeout = arguments["group_rank"], arguments["group_size"], arguments["timeout"]
    store = PrefixStore("opstrata", arguments["store"])
    keys, wire = [f"address {each}" for each in range(size)], Wire(rank, size)
    try:
        store.set(keys[rank], wire.address)
        made = make_group(**arguments)
        if not store.check(keys):
            wire.close()
            return made
        addresses = [store.get(key).decode() for key in keys]
        carrier = Carrier(PrefixStore(addresses[0], store), rank, size, timeout)
        world = World(rank, size, wire, carrier, timeout.total_seconds())
        wire.connect(addresses, world.hear, timeout.total_seconds())
    except BaseException:
        wire.close()
        raise
    add_world(made[0], world)
    return made
