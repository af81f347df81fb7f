"""Start vLLM's server on the emulator, as the manual does, and ask it a question on loopback.

    python scripts/engines/serve_vllm.py [MODEL]

The exit status is 0 if the answer is transformers' on the CPU, the server ends well, and its report
lists kernels that Inductor generated.
"""

import json
import signal
import socket
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from models import right_tokens
from transformers import AutoTokenizer

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
_LONGEST_START = 3600  # Seconds.


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def ask(port: int, path: str, body: Any = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request) as response:
        return bytes(response.read())


def memory_of(server: psutil.Process) -> int:
    """Of all its processes, with each shared page counted once."""
    total = 0
    with suppress(psutil.Error):
        for process in (server, *server.children(recursive=True)):
            total += process.memory_full_info().pss
    return total


def wait_until_serving(server: psutil.Popen, port: int) -> int:
    """Gives the most memory that it was seen to take."""
    most = 0
    for _ in range(_LONGEST_START):
        if server.poll() is not None:
            sys.exit(f"the server ended with status {server.returncode}")
        most = max(most, memory_of(server))
        with suppress(OSError):
            ask(port, "health")
            return most
        time.sleep(1)
    sys.exit("the server did not start")


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> int:
    port, start = free_port(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        emulator = ["-m", "opstrata.emulator", "--preset", "vllm", "--report", str(report)]
        serve = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1"]
        server = psutil.Popen([sys.executable, *emulator, *serve, "--port", str(port)])
        try:
            memory = wait_until_serving(server, port)
            seconds = time.perf_counter() - start
            question = {"messages": MESSAGES, "temperature": 0, "max_tokens": 20}
            reply = json.loads(ask(port, "v1/chat/completions", question))
            memory = max(memory, memory_of(server))
        finally:
            with suppress(psutil.Error):
                server.send_signal(signal.SIGINT)
            status = server.wait()
        launches = json.loads(report.read_text())["launches"]

    text, tokenizer = (
        reply["choices"][0]["message"]["content"],
        AutoTokenizer.from_pretrained(model),
    )
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    right, total = right_tokens(model, [prompt], [tokenizer.encode(text)])
    generated = [kernel for kernel in launches if kernel.startswith("triton_")]
    print(f"The answer is {text!r}, and {right} of its {total} tokens are right.")
    print(f"The server started in {seconds:.0f} s, and took at most {memory / 1e9:.1f} GB.")
    print(f"It launched {len(launches)} kernels, of which {len(generated)} are Inductor's.")
    return int(status != 0 or not 0 < right == total or not generated)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
