"""What the driver says of each emulated GPU."""

import uuid
from dataclasses import dataclass

from opstrata.emulator._base import gpus
from opstrata.platforms import Platform

DRIVER_VERSION, CUDA_VERSION, HIP_VERSION = "580.65.06", "13.0", "7.0.0"


@dataclass(frozen=True)
class DeviceProperties:
    """What `torch.cuda.get_device_properties` gives. Clock rates are in kHz."""

    name: str
    major: int
    minor: int
    gcnArchName: str
    total_memory: int
    multi_processor_count: int
    L2_cache_size: int
    warp_size: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    clock_rate: int
    memory_clock_rate: int
    memory_bus_width: int
    uuid: uuid.UUID
    pci_bus_id: int
    pci_device_id: int = 0
    pci_domain_id: int = 0
    shared_memory_per_block: int = 48 * 1024
    regs_per_multiprocessor: int = 65536
    max_threads_per_block: int = gpus.MOST_THREADS
    max_threads_per_multi_processor: int = 2048
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def properties(platform: Platform, index: int) -> DeviceProperties:
    card, shared = gpus.card(platform), gpus.shared_memory_bytes(platform)
    is_hip = platform.is_hip()
    return DeviceProperties(
        card.name,
        *gpus.capability(platform),
        gcnArchName=f"{gpus.triton_arch(platform)}:sramecc+:xnack-" if is_hip else card.name,
        total_memory=gpus.memory_bytes(platform),
        multi_processor_count=gpus.multiprocessors(platform),
        L2_cache_size=platform.l2_bytes or 40 * 2**20,
        warp_size=gpus.warp_size(platform),
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared if is_hip else shared + 1024,
        clock_rate=1000 * card.clock_mhz,
        memory_clock_rate=1000 * card.memory_clock_mhz,
        memory_bus_width=card.bus_bits,
        uuid=uuid.UUID(int=index + 1),
        pci_bus_id=index + 1,
    )
