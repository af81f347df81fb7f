"""Judge a single call of any implementation, on the tensors' own device."""

from collections.abc import Callable
from typing import Any

import torch

from opstrata.emulator import Unsupported
from opstrata.harness.lookup import AnyOp
from opstrata.harness.nesting import Arguments
from opstrata.harness.tensors import copies_of
from opstrata.verify._checks.call import snapshot_of
from opstrata.verify._emulator import reporting
from opstrata.verify._findings import Fault, Kind
from opstrata.verify._oracle.compare import Criteria, as_fault
from opstrata.verify._oracle.rough import expect
from opstrata.verify._subject import subject_of


def check_call(op: AnyOp, function: Callable[..., Any], arguments: Arguments) -> str | None:
    """The fault in `function(**arguments)`, or None. It runs on copies.

    Values, shapes, dtypes and unchanged inputs are checked, and strides and aliasing are not, so
    that it suits a baseline too. An error from the reference is raised: the call itself is wrong.
    """
    subject = subject_of(op)
    bound = subject.bind(arguments)
    expectation = expect(subject, bound)
    copies = copies_of(bound)
    snapshot = snapshot_of(subject, copies)
    try:
        with torch.no_grad(), reporting():
            returned = function(**copies)
    except Unsupported:
        raise
    except Exception as error:
        return str(Fault(Kind.ERROR, f"{type(error).__name__}: {error}"))
    for breach in snapshot.changes():
        return str(as_fault(breach))
    fault = expectation.judge(subject.results(returned, copies), Criteria())
    return None if fault is None else str(fault)
