"""Check that SGLang's ModelRunner, on the emulator, gives the tokens that transformers does.

    python -m opstrata.emulator --gpu h100 --preset sglang scripts/engines/run_sglang.py MODEL

It needs sglang-requirements.txt. The runner is driven in this process, with no server.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from models import Tokens, right_tokens
from sglang.benchmark import one_batch
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

# Of unequal lengths. The last is longer than a tiny model's sliding window.
PROMPTS = [[5, 17, 300], [411, 8, 8, 93, 256, 31, 77], list(range(100, 140, 2))]
NEW_TOKENS = 8


def save_tokenizer(folder: str) -> None:
    """SGLang loads one, though it is given numbers here, and a tiny model has none."""
    words = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def start_runner(model: Path, tokenizer: str, with_graphs: bool) -> Any:
    settings = ServerArgs(
        model_path=str(model),
        tokenizer_path=tokenizer,
        host="127.0.0.1",
        dtype="float16",
        disable_cuda_graph=not with_graphs,
        context_length=64,
        max_running_requests=4,
        max_total_tokens=512,
    )
    settings.resolve_once()
    publish(settings, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    one_batch._init_process_global_configs()
    any_free_port = SimpleNamespace(nccl_port=0)
    runner, _ = one_batch.load_model(settings, any_free_port, gpu_id=0, tp_rank=0)
    return runner


def generate(runner: Any) -> Tokens:
    """Each prompt's greedy answer."""
    requests = one_batch.prepare_synthetic_inputs_for_latency_test(0, 0, PROMPTS)
    tokens, _, batch = runner.extend(requests)
    steps = [tokens.tolist()]
    while len(steps) < NEW_TOKENS:
        tokens, _ = runner.decode(tokens, batch)
        steps.append(tokens.tolist())
    return list(zip(*steps, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="a folder that transformers has saved")
    parser.add_argument("--graphs", action="store_true", help="run with CUDA graphs")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as tokenizer:
        save_tokenizer(tokenizer)
        answers = generate(start_runner(arguments.model, tokenizer, arguments.graphs))
    right, total = right_tokens(arguments.model, PROMPTS, answers)
    print(f"{right} of {total} tokens are right")
    return 0 if right == total else 1


if __name__ == "__main__":
    sys.exit(main())
