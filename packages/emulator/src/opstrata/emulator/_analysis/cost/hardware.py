"""How fast each GPU is: all the constants of the estimate that differ between GPUs."""

from dataclasses import dataclass, field, replace

from opstrata.emulator._base import gpus
from opstrata.emulator._base.findings import Unsupported
from opstrata.platforms import Platform

SECTOR = 32  # Bytes: the least that memory or L2 moves.
THREADS_RESIDENT = 2048  # On one multiprocessor.
ISSUE_SHARE = 0.85  # Of its cycles, those in which a busy scheduler finds a warp that is ready.
LAUNCH_US = 2.0  # From the end of one kernel until the next has the GPU.
WAIT_US = 30.0  # The GPU idles while a result goes to the host, and Python makes the next launch.
HOST_LINK_BYTES_PER_US = 25e3  # PCIe, with pageable and pinned memory alike.
_SMOOTHNESS = 4


@dataclass(frozen=True)
class Hardware:
    """One GPU. Its rates are what good kernels sustain, which is less than the data sheet's peak.

    Attributes:
        start_us: What the first kernel of a call takes more, since none before it hides its start.
        memory_tb_per_s: Of a plain copy, counting reads and writes.
        tensor_tflops: Of the best bfloat16 product.
        old_tensor_tflops: The same by `mma.sync`, which later GPUs keep for compatibility.
        memory_latency: In cycles, as is `l2_latency`.
        l1_bytes: Of each multiprocessor, with its shared memory.
        fp32_lanes: Of each multiprocessor, as are `fp64_lanes`.
    """

    start_us: float
    memory_tb_per_s: float
    l2_tb_per_s: float
    tensor_tflops: float
    old_tensor_tflops: float
    memory_latency: int
    l2_latency: int
    l2_bytes: int
    l1_bytes: int
    fp32_lanes: int
    fp64_lanes: int
    platform: Platform = field(default_factory=lambda: Platform("cuda"))

    @property
    def clock_mhz(self) -> int:
        return gpus.card(self.platform).clock_mhz

    @property
    def multiprocessors(self) -> int:
        return gpus.multiprocessors(self.platform)

    def memory_us(self, size: float) -> float:
        return size / self.memory_tb_per_s / 1e6

    def l2_us(self, size: float) -> float:
        return size / self.l2_tb_per_s / 1e6

    def latency(self, missed: float) -> float:
        """In cycles, of a load of which this share misses L2."""
        return self.l2_latency + missed * (self.memory_latency - self.l2_latency)

    def kept_in_l2(self, traffic: float) -> float:
        """The share of some data that L2 still holds once so many other bytes have come in.

        L2 has two halves, and what both use is in both. So it holds from half its size to all.
        """
        return min(max(2 - 2 * traffic / self.l2_bytes, 0.0), 1.0)


_KIB, _MIB = 2**10, 2**20
_A100 = Hardware(
    start_us=5.5,
    memory_tb_per_s=1.75,
    l2_tb_per_s=6,
    tensor_tflops=275,
    old_tensor_tflops=275,
    memory_latency=750,
    l2_latency=260,
    l2_bytes=40 * _MIB,
    l1_bytes=192 * _KIB,
    fp32_lanes=64,
    fp64_lanes=32,
)
_H100 = Hardware(
    start_us=3.5,
    memory_tb_per_s=3.05,
    l2_tb_per_s=10,
    tensor_tflops=790,
    old_tensor_tflops=600,
    memory_latency=1000,
    l2_latency=340,
    l2_bytes=50 * _MIB,
    l1_bytes=256 * _KIB,
    fp32_lanes=128,
    fp64_lanes=64,
)
_B200 = replace(
    _H100,
    start_us=6.5,
    memory_tb_per_s=6.9,
    l2_tb_per_s=17,
    tensor_tflops=1650,
    memory_latency=1200,
    l2_latency=400,
    l2_bytes=126 * _MIB,
)
_BY_DRIVERS_NAME = {
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA H100 80GB HBM3": _H100,
    "NVIDIA H200": replace(_H100, memory_tb_per_s=4.3),
    "NVIDIA B200": _B200,
}


def hardware_of(platform: Platform) -> Hardware:
    """Raises Unsupported for a GPU whose rates are not known."""
    if (known := _BY_DRIVERS_NAME.get(gpus.card(platform).name)) is not None:
        return replace(known, platform=platform)
    raise Unsupported(
        f"there is no estimate for the {platform.name}, since there are no recorded times to hold "
        "one to; there is for the A100, H100, H200 and B200"
    )


def overlapped(*times: float) -> float:
    """Of things that go on side by side: the longest, and up to a fifth more if two are close."""
    return float(sum(time**_SMOOTHNESS for time in times) ** (1 / _SMOOTHNESS))
