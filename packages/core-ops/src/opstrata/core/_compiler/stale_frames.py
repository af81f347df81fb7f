"""Dynamo has no guard on a custom op's schema, fake or backward (torch 2.11 to 2.16).

So when one changes, as at a reload, the compiled code of each function that traced it is dropped.
"""

import weakref
from collections import defaultdict
from types import CodeType

from torch._C._dynamo.eval_frame import reset_code

from opstrata.core._compiler.traced import TracedCall
from opstrata.core._torch.tracing import tracing_context

# For each op's name. They go by identity, since equal code may have been compiled twice.
_frames: dict[str, weakref.WeakValueDictionary[int, CodeType]]
_frames = defaultdict(weakref.WeakValueDictionary)


def on_trace(call: TracedCall) -> None:
    for code in tracing_context().traced_code[:1]:  # The others were inlined into the first.
        _frames[call.overload.name()][id(code)] = code


def forget(op_name: str) -> None:
    for code in list(_frames.pop(op_name, {}).values()):
        reset_code(code)
