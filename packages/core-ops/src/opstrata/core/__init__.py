"""Register kernels as torch ops, choose among them, and compile around them."""

from opstrata.core._contracts import ContractError, check_contracts
from opstrata.core._custom_ops import direct_register_custom_op, register_custom_op
from opstrata.core._enabling import configure_custom_ops
from opstrata.core._kernel import Declined, Kernel, Priority
from opstrata.core._module import CustomOp
from opstrata.core._op import Op, get_op, inline_references, load_profile, op, registered_ops
from opstrata.core._partition import inductor_partition_rule_context, resolve_defined_ops
from opstrata.core._selection import Explanation
from opstrata.core._watching import observe_calls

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
