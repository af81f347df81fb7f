"""Judge a single call of any implementation, on real tensors."""

from collections.abc import Callable
from typing import Any

import torch

from opstrata.bench._emulator import reporting
from opstrata.bench._lookup import AnyOp
from opstrata.bench._verify._large import expect
from opstrata.bench._verify._subject import subject_of
from opstrata.bench._verify._tensors import (
    Arguments,
    bits,
    copy_of,
    map_tensors,
    parameter_of,
    tensors_of,
)
from opstrata.emulator import Unsupported


def check_call(op: AnyOp, function: Callable[..., Any], arguments: Arguments) -> str | None:
    """The fault in `function(**arguments)`, or None. It runs on copies, on their own device.

    Values, shapes, dtypes and unchanged inputs are checked, and strides and aliasing are not, so
    that it suits a baseline too. An error from the reference is raised: the call itself is wrong.
    """
    subject = subject_of(op)
    bound = subject.bind(arguments)
    expectation = expect(subject, bound)
    copies = map_tensors(lambda _, tensor: copy_of(tensor), bound)
    try:
        with torch.no_grad(), reporting():
            returned = function(**copies)
    except Unsupported:
        raise
    except Exception as error:
        return f"error: {type(error).__name__}: {error}"
    after = tensors_of(copies)
    for path, before in tensors_of(bound).items():
        declared = parameter_of(path) in subject.mutated
        if not declared and not torch.equal(bits(before), bits(after[path])):
            return f"changed input: it wrote to {path}, which is not in mutates_args"
    fault = expectation.judge(subject.results(returned, copies))
    return None if fault is None else str(fault)
