"""Time the registration of an op, and a call that has no shortcut, against vLLM's way.

python scripts/registration_cost.py
"""

import statistics
import time
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from opstrata.core import direct_register_custom_op, op, register_custom_op

ROUNDS = 300
LIBRARY = torch.library.Library("cost", "FRAGMENT")
RESULT = torch.empty(4)


def body(a: Tensor, b: Tensor, c: Tensor, factor: float) -> Tensor:
    return RESULT


def fake(a: Tensor, b: Tensor, c: Tensor, factor: float) -> Tensor:
    return torch.empty_like(a)


def with_a_list(tensors: list[Tensor], factor: float) -> Tensor:
    return RESULT


def as_vllm_does(name: str) -> None:
    LIBRARY.define(name + torch.library.infer_schema(body, mutates_args=()))
    LIBRARY.impl(name, body, "CPU")
    LIBRARY._register_fake(name, fake)


WAYS: dict[str, Callable[[str], object]] = {
    "vLLM's helper": as_vllm_does,
    "direct_register_custom_op": lambda name: direct_register_custom_op(
        name, body, [], fake, LIBRARY
    ),
    "register_custom_op": lambda name: register_custom_op(body, op_name=name, fake_impl=fake),
    "@op": lambda name: op(name)(body),
}


def time_registrations() -> None:
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    for round_ in range(ROUNDS):
        for number, (way, register) in enumerate(WAYS.items()):
            start = time.perf_counter()
            register(f"op_{round_}_{number}")
            times[way].append(time.perf_counter() - start)
    for way, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own, times["vLLM's helper"], strict=True))
        print(f"{way:28}{1e6 * statistics.median(own):6.0f} us{ratio:6.2f}")


def time_a_dispatched_call() -> None:
    LIBRARY.define("theirs" + torch.library.infer_schema(with_a_list, mutates_args=()))
    LIBRARY.impl("theirs", with_a_list, "CPU")
    direct_register_custom_op("ours", with_a_list, target_lib=LIBRARY)
    tensors = [torch.empty(4) for _ in range(3)]

    def seconds(overload: Callable[..., object]) -> float:
        return timeit.timeit(lambda: overload(tensors, 0.5), number=300)

    ours, theirs = torch.ops.cost.ours.default, torch.ops.cost.theirs.default
    with torch.inference_mode():
        ratio = statistics.median(seconds(ours) / seconds(theirs) for _ in range(ROUNDS))
    print(f"A call with a list of tensors costs {ratio:.2f} times as much.")


if __name__ == "__main__":
    time_registrations()
    time_a_dispatched_call()
