from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from opstrata.platforms import (
    Platform,
    Requirement,
    _current,
    current_platform,
    get_platform,
    on_platform_change,
    use_platform,
)

KINDS = ["cuda", "hip", "xpu", "npu", "musa", "tpu", "mps", "cpu", "oot"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_answers_yes_to_its_own_question_only(kind):
    with use_platform(kind):
        assert [each for each in KINDS if getattr(current_platform, f"is_{each}")()] == [kind]


def test_an_override_covers_every_device_and_thread():
    mine = Platform("oot", "mine")
    with use_platform(mine), ThreadPoolExecutor(1) as pool:
        assert set(pool.map(get_platform, [None, "cpu", "cuda:3", torch.device("meta")])) == {mine}
        assert str(current_platform) == "mine (oot)"


def test_blocks_nest_and_end_on_an_error():
    with use_platform("a100"):
        with pytest.raises(KeyError), use_platform("h100"):
            raise KeyError
        with use_platform(current_platform):
            assert current_platform.arch == (8, 0)
    assert current_platform.is_cpu()


def test_blocks_may_be_left_out_of_order():
    first, second = use_platform("a100"), use_platform("h100")
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert current_platform.arch == (9, 0)
    assert current_platform.is_cpu()


def test_callbacks_see_each_change(monkeypatch):
    monkeypatch.setattr(_current, "_callbacks", [])
    seen = []
    on_platform_change(lambda: seen.append(current_platform.kind))
    with use_platform("h100"), use_platform("mi300x"):
        pass
    assert seen == ["cuda", "hip", "cuda", "cpu"]


def test_the_environment_overrides_detection_and_a_block_overrides_both(monkeypatch):
    monkeypatch.setenv("OPSTRATA_PLATFORM", "mi300x")
    assert get_platform("cpu").is_hip()
    with use_platform("cpu"):
        assert current_platform.is_cpu()


def test_a_misspelt_name_gets_the_nearest_one(monkeypatch):
    with pytest.raises(ValueError, match="did you mean 'mi300x'"):
        use_platform("mi300")
    with pytest.raises(TypeError, match="a name such as"):
        use_platform(None)
    monkeypatch.setenv("OPSTRATA_PLATFORM", "h1000")
    with pytest.raises(ValueError, match="OPSTRATA_PLATFORM 'h1000'; did you mean 'h100'"):
        get_platform()


def test_compiled_code_asks_without_a_graph_break_and_follows_overrides():
    needs_fp8 = Requirement("cuda", min_arch=(8, 0), features={"fp8"})

    def forward(x):
        facts = [
            current_platform.is_cuda(),
            get_platform(x.device).is_cpu(),
            get_platform("xpu").is_xpu(),
            needs_fp8.rejects(get_platform()) is None,
        ]
        return x + torch.tensor(facts)

    compiled, x = torch.compile(forward, fullgraph=True, backend="eager"), torch.zeros(4)
    assert compiled(x).tolist() == [0, 1, 1, 0]
    for name, expected in ("h100", [1, 0, 0, 1]), ("a100", [1, 0, 0, 0]), ("mi300x", [0] * 4):
        with use_platform(name):
            assert compiled(x).tolist() == expected
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x).tolist() == [0, 1, 1, 0]
