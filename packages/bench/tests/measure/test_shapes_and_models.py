import functools
import json

import pytest

from opstrata.bench import Results
from opstrata.bench._workloads.model import model_sizes
from opstrata.harness.calls import shape_files
from opstrata.harness.calls.shapes import from_flags
from opstrata.harness.errors import UsageError

from_file = functools.partial(shape_files.from_file, say=pytest.fail)
KEYS = {"tokens": 1, "hidden": 1, "head_size": 1, "bias": False, "group": None}
CLEAN = [{"tokens": 1, "hidden": 4096}, {"tokens": 512, "hidden": 576}]


@pytest.fixture
def read(tmp_path):
    def read(content, name="shapes.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return from_file(tmp_path / name, KEYS)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "tokens,hidden\n1,4096\n512,576\n",
        "\ufefftokens,hidden\r\n1,4096\r\n512,576",
        "tokens,hidden\r1,4096\r512,576\r",
        "Tokens ; HIDDEN\n 1 ; 4096,0\n\n;\n512;576.00\n\n",
        "sep=;\ntokens;hidden\n1;4096\n512;576\n",
        'Shapes, by tokens\n\n"tokens", "hidden",\n"1", "4096.0",\n512,5.76e2,\n',
        "tokens\n,hidden,tokens\n,4096,1\n# prefill\n,576,512\n",
        "# tokens,hidden\n1,4096\n512,576\n",
        "#,case,tokens,hidden\n1,first,1,4096\n#2,#2 prefill,512,576\n",
        "Remarks,tokens,hidden\nLlama 3,1,4096\n,512,576\n",
        "tokens,hidden\n1,4096\ntokens,hidden\n512,576\n",
        "tokens\thidden\n1\t4096\n512\t576\n".encode("utf-16"),
        "Größen\ntokens,hidden\n1,4096\n512,576\n".encode("cp1252"),
        '\ufeff[{"Tokens": 1, " hidden ": 4096.0}, {"tokens": "512", "hidden": 576}]',
        '{"shapes": [{"tokens": 1, "hidden": 4096}, {"tokens": 512, "hidden": 576}]}',
    ],
)
def test_files_as_people_save_them_give_the_clean_result(read, content):
    found = read(content)
    assert found == CLEAN
    assert {type(value) for shape in found for value in shape.values()} == {int}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('tokens,hidden\n1,8\n2,"4,096"\n', "row 3: hidden: '4,096' is ambiguous"),
        ("tokens;hidden\n1;4.000\n", "row 2: hidden: '4.000' is ambiguous"),
        ("tokens,hidden\n1,4,096\n", "row 2: '096' is in a column that has no name"),
        ("tokens,hidden\n1.5,8\n", "row 2: tokens: '1.5' is not a whole number"),
        ("tokens,hidden\n\n1\n", "row 3: hidden: the value is missing"),
        ("tokens,hiden\n1,8\n", "row 1: unknown shape key 'hiden'; did you mean 'hidden'"),
        ("tokens,hidden\n#DIV/0!,8\n2,8\n", "row 2: tokens: '#DIV/0!' is not"),
        ('tokens,note\n1,"a\n2,b\n3,c\n', "row 2: a quote is not closed"),
        ("tokens,d_model\n1,2k\n", "row 1: unknown shape key 'd_model'"),
        ("tokens,width\n1,8\n", "row 1: unknown shape key 'width'"),
        ("tokens,dtype\n1,float16\n", "row 1: unknown shape key 'dtype'"),
        ("tokens,Tokens\n1,8\n", "row 1: tokens is given twice"),
        ("1,4096\n512,576\n", "row 1: expected a header"),
        ("1,4096\ntokens,hidden\n2,8\n", "row 1: sizes come before the header"),
        ("tokens,hidden\n", "holds no shapes"),
        ("", "holds no shapes"),
        (b"PK\x03\x04\x00\x00", "is not text"),
        ('[{"tokens": 1}, {"tokens": true}]', "shape 2: tokens: True is not a whole number"),
        ('[{"tokens": 1, "tokens": 2}]', "a key twice"),
        ('[{"tokens": 1},]', "not valid JSON"),
        pytest.param("tokens\n" + "1\n" * 5000, "limit is 4096", id="many"),
        pytest.param("tokens\n" + " " * 2**20, "size limit of 1 MiB", id="large"),
    ],
)
def test_anything_else_names_the_row_and_the_cause(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_flags_and_lists_give_every_combination(read):
    expected = [{"tokens": n, "head_size": 64, "bias": True} for n in (1, 512)]
    assert from_flags(["tokens=1, 512", "Head-Size = 64.0", "bias=TRUE"], KEYS) == expected
    assert read('{"tokens": [1, 512], "headSize": 64, "bias": true}', "s.json") == expected


LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
SIZES = {
    "hidden": 4096,
    "intermediate": 14336,
    "query_heads": 32,
    "kv_heads": 8,
    "head_size": 128,
    "vocab": 128256,
}


@pytest.mark.parametrize(
    ("config", "differences"),
    [
        (LLAMA, {}),
        ({**LLAMA, "head_dim": None, "hidden_size": 4096.0}, {}),
        ({"text_config": {**LLAMA, "model_type": "gemma3_text"}}, {"head_size": 256}),
        ({**LLAMA, "qk_rope_head_dim": 64}, {"rotary": 64}),
        ({**LLAMA, "rope_parameters": {"partial_rotary_factor": 0.25}}, {"rotary": 32}),
        ({**LLAMA, "num_key_value_heads": None, "attn_config": {"kv_n_heads": 4}}, {"kv_heads": 4}),
        ({**LLAMA, "head_dim": 256}, {"head_size": 256}),
        ({**LLAMA, "model_type": "qwen", "intermediate_size": 22016}, {"intermediate": 11008}),
        ({**LLAMA, "model_type": "chatglm"}, {"rotary": 64}),
        ({**LLAMA, "model_type": "lfm2", "block_ff_dim": 6656}, {"intermediate": 4608}),
        ({**LLAMA, "num_key_value_heads": None}, {"kv_heads": 32}),
        ({"hidden_size": 2048, "text_config": LLAMA, "vision_config": {"hidden_size": 8}}, {}),
        ({**LLAMA, "intermediate_size": [14336, 14336]}, {}),
        (
            {"n_embd": 4096, "n_head": 32, "n_inner": None, "vocab_size": 128256},
            {"intermediate": 16384, "kv_heads": 32},
        ),
    ],
)
def test_configs_as_models_ship_them(tmp_path, config, differences):
    (tmp_path / "config.json").write_bytes(json.dumps(config).encode("utf-8-sig"))
    for model in (tmp_path, tmp_path / "config.json"):
        assert model_sizes(str(model)).for_op([*SIZES, "rotary"]) == {**SIZES, **differences}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "no JSON object"),
        ({"vocab_size": 5}, "no hidden_size"),
        ({**LLAMA, "hidden_size": "big"}, "hidden_size: 'big' is not a whole number"),
        ({**LLAMA, "num_attention_heads": 0}, "num_attention_heads is 0"),
        ({**LLAMA, "partial_rotary_factor": "half"}, "partial_rotary_factor: 'half' is not"),
    ],
)
def test_a_bad_config_names_the_field(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=message):
        model_sizes(str(tmp_path))


def test_a_model_gives_the_sizes_and_a_missing_one_is_never_made_up(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 24}')
    assert cli("bench measured::scale --model . --json out.json").code == 0
    shapes = [case.shape for case in Results.load("out.json").cases]
    assert shapes == [{"tokens": 1, "hidden": 24}, {"tokens": 16, "hidden": 24}]
    assert "add --shape intermediate=N" in cli("bench silu_and_mul --model .").err


def test_a_file_of_shapes_reaches_the_command(cli, samples):
    assert cli("bench measured::scale --json out.json --shapes", samples / "shapes.csv").code == 0
    assert [case.shape for case in Results.load("out.json").cases] == CLEAN


def test_a_misspelt_model_gets_the_nearest_name(cli, monkeypatch):
    def offline(*arguments):
        raise OSError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    run = cli("bench rms_norm --model HuggingFaceTB/SmolLM2-135M-Instrukt")
    assert (run.code, "did you mean 'HuggingFaceTB/SmolLM2-135M-Instruct'" in run.err) == (2, True)


@pytest.mark.network
def test_a_hub_id_gives_the_published_sizes():
    sizes = model_sizes("HuggingFaceTB/SmolLM2-135M-Instruct").sizes
    assert [sizes[key] for key in SIZES] == [576, 1536, 9, 3, 64, 49152]
