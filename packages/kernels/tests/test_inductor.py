import json
import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from opstrata.core import load_profile
from opstrata.kernels import fused_add_rms_norm, rms_norm, silu_and_mul, warmup
from opstrata.platforms import get_platform

WIDTH = 200  # No other test compiles for it.


def selected(op, *arguments):
    return op.explain(*arguments).selected


def test_warmup_covers_every_token_count_and_nothing_else():
    weight = torch.randn(WIDTH)
    explanation = rms_norm.explain(torch.randn(2, 3, WIDTH), weight)
    assert (explanation.selected, "warmup" in explanation.reasons["inductor"]) == (
        "reference",
        True,
    )
    assert warmup(rms_norm, torch.randn(1, 1, WIDTH), weight) == "inductor"
    for leading in [(1, 1), (2, 3), (7, 1), (3, 509), (61, 61)]:
        x = torch.randn(*leading, WIDTH)
        assert selected(rms_norm, x, weight) == "inductor"
        torch.testing.assert_close(
            rms_norm(x, weight), functional.rms_norm(x, [WIDTH], weight, 1e-6)
        )

    # The compiled code would misread each of these.
    for x, w, eps in [
        (torch.randn(2, 3, WIDTH).half(), weight.half(), 1e-6),
        (torch.randn(2, 3, WIDTH), weight, 0.5),
        (torch.randn(2, 3, 2 * WIDTH)[..., ::2], weight, 1e-6),
        (torch.randn(6, WIDTH), weight, 1e-6),
        (torch.randn(0, 3, WIDTH), weight, 1e-6),
    ]:
        assert selected(rms_norm, x, w, eps) == "reference"
        torch.testing.assert_close(rms_norm(x, w, eps), functional.rms_norm(x, [WIDTH], w, eps))


@pytest.mark.exhaustive
def test_one_build_reads_any_row_stride_and_keeps_the_middle_rounding():
    weight = torch.randn(WIDTH).bfloat16()
    options = {"cast_before_weight": True}

    def sliced(tokens, padding):
        return torch.randn(tokens, WIDTH + padding).bfloat16()[:, :WIDTH]

    with torch.inference_mode():
        warmup("fused_add_rms_norm", sliced(2, 8), sliced(2, 8), weight, **options)
    for tokens, padding in [(2, 1), (300, 999)]:
        x, residual = sliced(tokens, padding), sliced(tokens, 3)
        expected = "inductor" if torch.__version__ >= "2.13" else "reference"
        assert selected(fused_add_rms_norm, x, residual, weight, 1e-6, 0.0, True) == expected
        out, total = fused_add_rms_norm(x, residual, weight, **options)
        normed = functional.rms_norm(x.float() + residual.float(), [WIDTH], eps=1e-6)
        assert (out != normed.bfloat16() * weight).float().mean() < 0.01  # One rounding: 0.26.
        assert torch.equal(total, x + residual)
    with pytest.raises(ValueError, match="residual"):
        fused_add_rms_norm(sliced(2, 8), sliced(3, 8), weight, **options)


def test_a_wrong_example_gets_the_op_s_own_error():
    with pytest.raises(ValueError, match="weight"):
        warmup(rms_norm, torch.randn(2, WIDTH), torch.randn(WIDTH + 1))


@pytest.mark.exhaustive
def test_with_no_compiler_the_reference_serves_and_says_why(tmp_path):
    source = (
        "import torch; from opstrata.kernels import rms_norm, warmup;"
        "args = torch.ones(1, 8), torch.ones(8);"
        "print(warmup(rms_norm, *args), rms_norm(*args).sum().round(), rms_norm.explain(*args))"
    )
    env = {**os.environ, "CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", source], env=env, capture_output=True, text=True, check=True
    )
    assert done.stdout.startswith("reference tensor(8.)")
    assert "no C++ compiler was found" in done.stdout
    assert "will not serve: no C++ compiler" in done.stderr


@pytest.mark.exhaustive
def test_a_profile_s_winner_is_built_from_inside_a_compiled_graph(tmp_path):
    rule = {"op": "opstrata::silu_and_mul", "kernel": "inductor", "dtypes": {"x": "float32"}}
    rule |= {"token_argument": "x", "row_dims": 1, "min_tokens": 0, "max_tokens": None}
    hardware = {"kind": "cpu", "name": get_platform("cpu").name}
    profile = {"format": "opstrata.profile", "version": 1, "hardware": hardware, "rules": [rule]}
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    x = torch.randn(2, 2 * WIDTH)
    load_profile(tmp_path / "profile.json")
    try:
        found = torch.compile(lambda x: silu_and_mul(x) + 1, backend="aot_eager")(x)
    finally:
        load_profile(None)
    torch.testing.assert_close(found, functional.silu(x[:, :WIDTH]) * x[:, WIDTH:] + 1)
    assert selected(silu_and_mul, x) == "inductor"


@pytest.mark.exhaustive
def test_the_kernel_never_takes_the_build_that_another_call_was_given():
    x, weight = torch.randn(2, 3, WIDTH), torch.randn(WIDTH)
    assert warmup(rms_norm, x, weight) == "inductor"
    with pytest.raises(RuntimeError, match="not compiled for these dtypes"):
        rms_norm.kernels["inductor"].function(x.half(), weight)
