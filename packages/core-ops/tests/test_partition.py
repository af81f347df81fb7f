import re
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch._inductor import config, utils
from torch._inductor.scheduler import BaseSchedulerNode

from opstrata.core import (
    direct_register_custom_op,
    inductor_partition_rule_context,
    op,
    register_custom_op,
    resolve_defined_ops,
)


@op("partition::functional")
def functional(x: Tensor) -> Tensor:
    return x * 2


@register_custom_op(op_name="partition::mutating", mutates_args=["x"])
def mutating(x: Tensor) -> None:
    x.mul_(2)


def double(x: Tensor) -> Tensor:
    return x * 2


direct_register_custom_op("partition::named.fast", double, fake_impl=lambda x: x + 0)


def through_mutation(x):
    mutating(x)
    return x


def partitions(middle):
    """Inductor partitions only GPU work, so this passes the CPU's off as that."""
    torch.compiler.reset()
    x = torch.ones(8)
    with (
        config.patch(graph_partition=True, fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(BaseSchedulerNode, "is_gpu", return_value=True),
    ):
        utils.set_customized_partition_wrappers(lambda function, metadata: function)
        try:
            compiled = torch.compile(lambda x: middle(x + 1) + 3, fullgraph=True)
            result, (code,) = utils.run_and_get_code(compiled, x)
        finally:
            utils.set_customized_partition_wrappers(None)
    assert result.tolist() == [7] * 8
    return len(re.findall(r"def partition_\d", code))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("middle", "named"),
    [
        (functional, functional),
        (functional, "partition::functional"),
        (through_mutation, mutating),
        (through_mutation, torch.ops.partition.mutating.default),
        (torch.ops.partition.named.fast, "partition::named.fast"),
        (torch.ops.partition.named.fast, "partition::named"),
    ],
)
def test_the_graph_splits_at_the_op_only_inside_the_context(middle, named):
    with inductor_partition_rule_context([named]):
        assert partitions(middle) == 2
    assert partitions(middle) == 1


def test_contexts_nest_and_restore_after_an_error():
    def state():
        return list(config.custom_should_partition_ops), config.graph_partition

    with config.patch(graph_partition=False):
        with inductor_partition_rule_context([]):
            assert state() == ([], False)
        with inductor_partition_rule_context([functional]):
            with pytest.raises(ZeroDivisionError), inductor_partition_rule_context([mutating]):
                _ = len(state()[0]) == 2 and 1 / 0
            assert state() == (["partition::functional"], True)
        assert state() == ([], False)


def test_names_resolve_in_the_spellings_that_engines_use():
    names = ["partition::functional", "partition.functional", "partition::functional.default"]
    assert resolve_defined_ops(names) == [functional.overload] * 3
    assert resolve_defined_ops(["aten::add.Tensor"]) == [torch.ops.aten.add.Tensor]


def test_a_deferred_op_resolves(ns):
    register_custom_op(double, op_name=f"{ns}::f", out_shape=0, eager=False)
    assert [overload.name() for overload in resolve_defined_ops([f"{ns}::f"])] == [f"{ns}::f"]


def test_an_unknown_name_is_skipped_with_a_suggestion_unless_strict():
    with pytest.warns(UserWarning, match="Did you mean 'partition::functional'"):
        assert resolve_defined_ops(["partition::functionl"]) == []
    with pytest.raises(ValueError, match="no op is named"):
        resolve_defined_ops(["partition::name"], strict=True)
    with pytest.raises(TypeError, match="list"):
        resolve_defined_ops("partition::functional")
