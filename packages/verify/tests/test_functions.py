"""`verify` on a plain function: the conclusion, assumptions, refusals, and reading the example."""

import json
import pickle
from functools import partial
from pathlib import Path

import launchers
import pytest
import torch
from launchers import add, add_reference, randn

from opstrata.emulator import emulate
from opstrata.emulator._session import probing
from opstrata.verify import Failure, Report, Result, _emulator, verify

EXAMPLE = randn(4, 64), randn(4, 64) + 1


def verify_add(variant, **options):
    options = {"example": EXAMPLE, "reference": add_reference, "quick": True, **options}
    return verify(partial(add, variant=variant), **options)


def test_a_right_launcher_passes_every_case_with_no_hazard():
    report = verify_add(None, quick=False, strict=True)
    assert report.ok, report
    assert report.results[0].passed > 150
    assert str(report).startswith(f"add: right in {report.results[0].passed} cases\n")


@pytest.mark.parametrize(
    ("variant", "conclusion", "assumes"),
    [
        (
            "unit_stride",
            "add: right on contiguous inputs; assumes stride(-1) == 1 for x and y",
            ["unit_stride:x,y"],
        ),
        ("dense_y", "add: right on contiguous inputs; assumes contiguous y", ["contiguous:y"]),
        (
            "int32_when_tall",
            "add: right on inputs of fewer than 2^31 elements; assumes offsets below 2^31",
            ["int32_offsets"],
        ),
        (
            "drops_nan",
            "add: right on finite inputs; assumes no NaN or infinity in x",
            ["finite:x"],
        ),
    ],
)
def test_the_conclusion_names_what_is_assumed_and_assume_accepts_it(variant, conclusion, assumes):
    report = verify_add(variant)
    assert (report.ok, report.conclusion, report.assumes) == (False, conclusion, assumes)
    accepted = verify_add(variant, assume=report.assumes)
    assert accepted.ok, accepted
    assert "allowed to assume" in accepted.conclusion


def test_an_assumption_about_one_tensor_does_not_excuse_another():
    assert verify_add("unit_stride", assume="unit_stride:x").assumes == ["unit_stride:y"]


def test_layout_failures_do_not_hide_a_size_that_is_wrong():
    report = verify_add("short_loop", quick=False)
    (bug,) = [failure for failure in report.failures if not failure.assumes]
    assert bug.kind == "unwritten output"
    assert report.conclusion.startswith("add: FAILS: unwritten output at x_dim0=1 x_dim1=257;")
    assert "also assumes stride(-1) == 1 for x and y" in report.conclusion


def test_no_call_is_made_outside_the_assumptions():
    seen = []

    def watched(x, y):
        seen.append(x.is_contiguous() and y.is_contiguous() and x.shape[1] % 8 == 0)
        return x + y

    sliced = randn(4, 128)[:, :64], randn(4, 64)
    assume = ["contiguous", lambda x: x.shape[1] % 8 == 0]
    report = verify(watched, example=sliced, reference=add_reference, assume=assume)
    assert report.ok, report
    assert len(seen) > 80
    assert all(seen)


def test_a_refused_layout_is_told_apart_from_a_wrong_result():
    report = verify_add("asserts")
    assert report.ok, report
    assert "refuses layouts other than contiguous x" in report.conclusion


def test_a_refused_size_is_rounded_up_so_that_wide_rows_are_still_tried():
    widths = set()

    def launcher(x, y):
        out = add(x, y, "by_sixteens")
        widths.add(x.shape[1])
        return out

    report = verify(launcher, example=EXAMPLE, reference=add_reference, quick=True)
    assert report.ok, report
    assert "refuses x_dim1=" in report.conclusion
    assert {48, 1040, 17008} <= widths


def test_a_function_that_refuses_its_own_example_fails():
    report = verify_add("by_sixteens", example=(randn(4, 7), randn(4, 7)))
    assert [failure.kind for failure in report.failures] == ["error"]


@pytest.mark.parametrize(
    ("variant", "kinds"),
    [(None, []), ("dense_y", ["out of bounds"]), ("int32", ["out of bounds"])],
)
def test_with_no_reference_faults_and_layouts_are_still_checked(variant, kinds):
    report = verify_add(variant, reference=None)
    assert [failure.kind for failure in report.failures] == kinds
    assert "it has no reference" in report.conclusion


def test_with_no_reference_a_result_that_depends_on_the_layout_is_found():
    def flat_read(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    assert verify(flat_read, example=EXAMPLE[0], quick=True).assumes == ["contiguous:x"]


def test_a_wrong_value_names_the_line_that_stored_it():
    report = verify_add(None, reference=lambda x, y: x - y, case="plain")
    lines = Path(launchers.__file__).read_text().splitlines()
    (line,) = [number for number, text in enumerate(lines, 1) if text.endswith("# The store.")]
    assert report.failures[0].place == f"launchers.py:{line}"
    assert f"add_kernel stored it at launchers.py:{line}" in report.failures[0].message


def shapes_seen(function, example, **options):
    """The shapes of each call that `verify` makes of a function that is its own reference."""
    seen = []

    def watched(*args):
        seen.append([tuple(each.shape) if torch.is_tensor(each) else each for each in args])
        return function(*args)

    report = verify(watched, example=example, reference=function, **options)
    assert report.ok, report
    return seen


def test_a_batch_of_one_grows_in_every_tensor():
    example = randn(1, 5, 8), randn(1, 5, 8), randn(1), randn(8)
    seen = shapes_seen(lambda a, b, c, w: (a + b) * c[:, None, None] * w, example, quick=True)
    assert {(a[0], b[0], c[0]) for a, b, c, _ in seen} >= {(1, 1, 1), (33, 33, 33)}
    assert all(a[0] == b[0] == c[0] for a, b, c, _ in seen)


def test_a_width_and_its_half_change_together_and_an_empty_output_is_no_obstacle():
    def gated(out, x, width):
        assert width == x.shape[1]
        out.copy_(x[:, : width // 2] * x[:, width // 2 :])

    garbage = torch.full((4, 24), torch.inf)
    seen = shapes_seen(gated, (garbage, randn(4, 48), 48), quick=True)
    assert all(2 * out[1] == x[1] == width for out, x, width in seen)
    assert max(width for *_, width in seen) > 2000


def test_broadcasting_by_accident_makes_no_call_valid():
    def halves(x):
        return x[:, : x.shape[1] // 2] * x[:, x.shape[1] // 2 :][:, : x.shape[1] // 2]

    def reference(x):
        gate, up = x.chunk(2, -1)
        return gate * up

    report = verify(halves, example=randn(4, 64), reference=reference, case="x_dim1=3")
    assert not report.failures
    assert "only by broadcasting" in str(report)


def test_an_option_is_varied_only_if_the_reference_heeds_it():
    def scaled(x, factor=2.0, level=64):
        assert level == 64
        return x * min(factor, 3.0)

    def reference(x, factor=2.0, level=64):
        return x * factor

    report = verify(scaled, example=randn(4, 8), reference=reference)
    assert "+factor=5.0" in report.failures[0].case
    assert "not tried: another level" in str(report)


def test_a_dict_example_suits_a_reference_with_other_names():
    example = {"x": EXAMPLE[0], "y": EXAMPLE[1]}
    assert verify(add, example=example, reference=lambda a, b: a + b, case="y:padded").ok


def test_a_function_may_write_only_what_its_reference_writes():
    report = verify(lambda x: x.mul_(2), example=randn(4, 8), reference=lambda x: x * 2, quick=True)
    assert report.failures[0].kind == "changed input"
    assert verify(lambda x: x.mul_(2), example=randn(4, 8), reference=lambda x: x.add_(x)).ok


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_reference_may_make_its_own_tensors_on_either_device(place):
    def reference(x, y):
        return x + y + torch.zeros(x.shape[1], device=place)

    assert verify_add(None, reference=reference).ok
    with emulate("h100"):
        report = verify_add(None, reference=reference, example=[each.cuda() for each in EXAMPLE])
    assert report.ok, report


@pytest.mark.sampled(2)
@pytest.mark.parametrize("variant", ["dense_y", "int32", "drops_nan", None])
@pytest.mark.parametrize("default_device", [None, "cuda"])
def test_an_emulated_device_gives_the_same_conclusion_as_the_cpu(variant, default_device):
    on_cpu = verify_add(variant, device="cpu").conclusion
    with emulate("h100"):
        torch.set_default_device(default_device)
        assert verify_add(variant, example=[each.cuda() for each in EXAMPLE]).conclusion == on_cpu


def test_a_report_with_hazards_and_assumptions_reads_back(tmp_path):
    report = Report(verify_add("dense_y").results + verify_add("waits").results)
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report == pickle.loads(pickle.dumps(report))
    assert json.loads((tmp_path / "report.json").read_text())["version"] == 1
    assert (type(report.results[0]), type(report.failures[0])) == (Result, Failure)


def test_progress_goes_to_standard_error_only_if_asked_or_on_a_terminal(capsys):
    verify_add(None)
    assert capsys.readouterr() == ("", "")
    verify_add(None, progress=True)
    assert capsys.readouterr().err.startswith("add float32: case 1 of ")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"assume": "contigous"}, "did you mean 'contiguous'"),
        ({"assume": "contiguous:z"}, "unknown tensor argument in assume 'z'"),
        ({"assume": [3]}, "assume takes words"),
        ({"assume": lambda x: 1 / 0}, "raised ZeroDivisionError"),
        ({"example": EXAMPLE[:1]}, r"add takes \(x, y, variant\), and not the example"),
        ({"example": 3}, "example must be a tuple or a dict"),
        ({"reference": lambda x: x}, r"the reference of add takes \(x\)"),
        ({"reference": lambda x, y: x @ y}, "the reference of add raises for the example"),
        ({"reference": "add"}, "reference must be a function"),
        ({"kernel": "fast"}, "has no kernel 'fast'"),
    ],
)
def test_a_wrong_call_says_what_to_do(options, words):
    with pytest.raises(ValueError, match=words):
        verify_add(None, **options)


def test_a_failure_says_what_an_example_with_one_row_left_open():
    example = randn(1, 40), randn(1, 40)
    report = verify(
        lambda x, w: x * w[0], example=example, reference=lambda x, w: x * w, quick=True
    )
    assert "x and w have one row in the example, and were taken to grow together" in str(report)


def test_an_output_that_the_reference_does_not_write_is_explained():
    report = verify(
        lambda x, out: out.copy_(x), example=EXAMPLE, reference=lambda x, out: x + 0, case="plain"
    )
    assert "must be written by the reference too" in report.failures[0].message


def test_a_case_may_name_the_sizes_of_an_example_whose_sizes_cannot_change():
    relu = torch.ops.aten.relu.default
    assert verify(relu, example=EXAMPLE[0], case="self:padded")
    assert verify(relu, example=EXAMPLE[0], case="self_dim0=4 self_dim1=64 self:padded")
    with pytest.raises(ValueError, match="no size self_dim0 that can change"):
        verify(relu, example=EXAMPLE[0], case="self_dim0=5")


def test_a_triton_kernel_in_place_of_its_launcher_is_refused():
    with pytest.raises(ValueError, match="give the function that launches it"):
        verify(launchers.add_kernel, example=EXAMPLE)


def test_a_function_gets_the_gpus_tensors_and_so_do_the_weights_that_it_holds():
    weight, seen = randn(64), set()

    def scaled(x):
        seen.add((x.device.type, weight.device.type))
        return x * weight

    report = verify(scaled, example=(randn(4, 64),), reference=lambda x: x * weight, quick=True)
    assert (report.ok, seen) == (True, {("cuda", "cuda")}), report


@pytest.mark.parametrize("error", [0, 1])
def test_a_function_that_needs_the_cpus_tensors_is_judged_there(error):
    def by_numpy(x):
        return torch.from_numpy(x.detach().numpy() * 2 + error).contiguous()

    report = verify(by_numpy, example=(randn(4, 64),), reference=lambda x: x * 2, quick=True)
    assert report.ok == (not error), report
    assert "numpy" not in str(report).replace("by_numpy", "")


def test_a_function_may_insist_on_the_cpus_tensors():
    def doubled(x):
        assert x.is_cpu
        return x + x

    report = verify(doubled, example=(randn(4, 64),), reference=lambda x: x * 2, case="plain")
    assert report.ok, report


def test_a_job_starts_its_gpu_once(monkeypatch):
    started = []
    monkeypatch.setattr(
        probing, "emulating", lambda gpu: started.append(gpu) or _emulator.emulating(gpu)
    )
    report = verify(add, example=EXAMPLE, case="plain")
    assert (report.ok, len(started)) == (True, 1), report


def test_with_no_compiler_a_function_in_plain_torch_is_still_verified(monkeypatch):
    monkeypatch.setattr(_emulator, "can_emulate", lambda: False)
    seen = set()

    def doubled(x):
        seen.add(x.device.type)
        return x + x

    report = verify(doubled, example=(randn(4, 64),), reference=lambda x: x * 2, case="plain")
    assert (report.ok, seen) == (True, {"cpu"}), report
