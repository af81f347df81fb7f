"""Register kernels as torch ops, choose among them, and compile around them."""

from opstrata.core._checking.contracts import ContractError, check_contracts
from opstrata.core._checking.observers import observe_calls
from opstrata.core._engines.custom_op import CustomOp
from opstrata.core._engines.enabling import configure_custom_ops
from opstrata.core._engines.partitioning import (
    inductor_partition_rule_context,
    resolve_defined_ops,
)
from opstrata.core._engines.registration import direct_register_custom_op, register_custom_op
from opstrata.core._ops.lookup import get_op, inline_references, load_profile, registered_ops
from opstrata.core._ops.op import Op, op
from opstrata.core._selection.kernel import Declined, Kernel, Priority
from opstrata.core._selection.selector import Explanation

__all__ = [
    "ContractError",
    "CustomOp",
    "Declined",
    "Explanation",
    "Kernel",
    "Op",
    "Priority",
    "check_contracts",
    "configure_custom_ops",
    "direct_register_custom_op",
    "get_op",
    "inductor_partition_rule_context",
    "inline_references",
    "load_profile",
    "observe_calls",
    "op",
    "register_custom_op",
    "registered_ops",
    "resolve_defined_ops",
]
