"""The bindings under `mode="reduce-overhead"`, whose CUDA graphs keep one pool's books themselves.

A storage is given as the address of its `StorageImpl`, and a block as its own address.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from opstrata.emulator._base.patching import Patch
from opstrata.emulator._torch.binding import AddressVisitor, native
from opstrata.emulator._torch.cuda import while_emulating
from opstrata.emulator._torch.graphs import Pool

# A pool, and the blocks that were in use in it.
Checkpoint = tuple[Pool, frozenset[int]]


def _blocks_in_use(pool: Pool) -> frozenset[int]:
    found: list[int] = []
    native().visit_blocks_in_use(pool[1], AddressVisitor(found.append))
    return frozenset(found)


def _allocate_in(device: int, pool: Pool) -> None:
    native().use_pool(pool[1])
    native().set_thread_pool(pool[1])


def _restore(
    device: int, checkpoint: Checkpoint, stale: list[int], live: Sequence[int] = ()
) -> None:
    pool, wanted = checkpoint
    for storage in stale:
        native().set_owns_its_block(storage, False)
    for block in _blocks_in_use(pool) ^ wanted:
        native().set_block_in_use(block, block in wanted)
    for storage in live:
        native().set_owns_its_block(storage, True)


def _tensor_from(facts: dict[str, Any], storage: torch.UntypedStorage) -> torch.Tensor:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        empty = torch.empty(0, dtype=facts["dtype"], device=storage.device)
        layout = facts["storage_offset"], facts["size"], facts["stride"]
        return empty.set_(storage, *layout).data  # The last step gives it a version of 0.


def _are_at(tensors: Sequence[Any], addresses: Sequence[int], indices: Collection[int]) -> bool:
    return all(tensors[index].data_ptr() == addresses[index] for index in indices)


def graph_tree_patches() -> list[Patch]:
    bindings: dict[str, Callable[..., Any]] = {
        "_cuda_beginAllocateCurrentThreadToPool": _allocate_in,
        "_cuda_endAllocateToPool": lambda device, pool: native().set_thread_pool(0),
        "_cuda_releasePool": lambda device, pool: native().release_pool(pool[1]),
        "_cuda_getCheckpointState": lambda device, pool: (pool, _blocks_in_use(pool)),
        "_cuda_setCheckpointPoolState": _restore,
        "_cuda_checkPoolLiveAllocations": lambda _, pool, live: _blocks_in_use(pool) == set(live),
        "_cuda_cudaCachingAllocator_raw_delete": lambda at: native().set_block_in_use(at, False),
        "_has_Standard_Deleter": lambda storage: native().owns_its_block(storage),
        "_free_And_Remove_DeleterFn": lambda storage: native().set_owns_its_block(storage, False),
        "_set_storage_access_error_msg": lambda tensor, message: native().forbid_tensor(
            tensor._cdata, message.encode()
        ),
        "_set_storage_data_ptr_access_error_msg": lambda storage, message: native().forbid_storage(
            storage, message.encode()
        ),
        "_construct_CUDA_Tensor_From_Storage_And_Metadata": _tensor_from,
        "_tensors_data_ptrs_at_indices_equal": _are_at,
        "_cuda_get_conv_benchmark_empty_cache": lambda: False,
        "_cudnn_set_conv_benchmark_empty_cache": lambda is_on: None,
        "_cuda_cudaCachingAllocator_is_enabled": lambda: True,
        "_cuda_isHistoryEnabled": lambda: False,
    }
    patches = [while_emulating(torch._C, name, function) for name, function in bindings.items()]
    if not hasattr(torch._C, "_cuda_CUDAAllocator_AllocatorState"):  # It is only an annotation.
        patches.append((torch._C, "_cuda_CUDAAllocator_AllocatorState", tuple))
    return patches
