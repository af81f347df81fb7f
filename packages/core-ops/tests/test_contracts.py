import pytest
import torch
from torch import Tensor

from opstrata.core import ContractError, check_contracts, op, register_custom_op

BREACHES = {
    "changed 'x' without declaring it": lambda x: x.data.add_(1) + 0,
    "returned an alias of 'x'": lambda x: x[:],
    r"dtype torch.float64 where its fake says torch.float32": lambda x: x.double(),
    r"shape \(1, 3\) where its fake says \(2, 3\)": lambda x: x[:1] + 0,
    r"strides \(1, 2\) where its fake says \(3, 1\)": lambda x: x.T.contiguous().T,
}


@pytest.mark.parametrize("message", BREACHES)
def test_each_breach_is_caught_on_a_warm_op_and_only_while_checking(ns, message):
    @register_custom_op(op_name=f"{ns}::f", fake_impl=lambda x: torch.empty_like(x))
    def f(x: Tensor) -> Tensor:
        return BREACHES[message](x)

    x = torch.ones(2, 3)
    f(x), f(x)
    for call in (f, getattr(torch.ops, ns).f):
        with check_contracts(), pytest.raises(ContractError, match=f"{ns}::f .*{message}"):
            call(x)
    f(x)


def test_a_selected_kernel_is_checked_inside_a_compiled_graph(ns):
    @op(f"{ns}::f")
    def f(x: Tensor) -> Tensor:
        return x + 1

    f.kernel("sloppy")(lambda x: x.data.add_(1).clone())
    compiled = torch.compile(lambda x: f(x) * 2, backend="aot_eager", fullgraph=True)
    with check_contracts(), pytest.raises(ContractError, match="changed 'x'"):
        compiled(torch.ones(2))


def test_honest_ops_pass_with_nan_overlap_and_data_dependent_sizes(ns):
    @register_custom_op(op_name=f"{ns}::add", mutates_args=["out"], out_shape="out")
    def add(x: Tensor, out: Tensor) -> Tensor:
        return out.add_(x)

    def some(x):
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    @register_custom_op(op_name=f"{ns}::positive", fake_impl=some)
    def positive(x: Tensor) -> Tensor:
        return x[x > 0]

    x = torch.tensor([1.0, float("nan"), -1.0])
    with check_contracts(), torch.inference_mode():
        assert add(x, x)[0] == 2
        assert add(torch.ones(1).expand(3), torch.zeros(3)).tolist() == [1, 1, 1]
        assert positive(x).tolist() == [2]


@pytest.mark.exhaustive
def test_the_environment_turns_checking_on(run_python):
    source = """
        import torch
        from opstrata.core import ContractError, register_custom_op

        @register_custom_op(out_shape=0)
        def sloppy(x: torch.Tensor) -> torch.Tensor:
            return x.add_(1)

        try:
            sloppy(torch.ones(1))
        except ContractError as error:
            print(error)
    """
    assert "add it to mutates_args" in run_python(source, OPSTRATA_CHECK="1")


def test_an_untraceable_reference_passes_but_a_fake_that_raises_does_not(ns):
    @op(f"{ns}::f")
    def f(x: Tensor) -> Tensor:
        return x * 2 if x.sum() > 0 else x * 3

    with check_contracts():
        assert f(torch.ones(1)).item() == 2
        f.register_fake(lambda x: 1 / 0)
        with pytest.raises(ContractError, match="its fake raises ZeroDivisionError"):
            f(torch.ones(1))
