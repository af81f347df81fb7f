"""A small inference engine: continuous batching, chunked prefill, a paged cache and sampling.

    python examples/engine.py "What is the capital of France?" "Name three colours." [--compile]
    python -m opstrata.emulator examples/engine.py    # Triton kernels and a CUDA graph, with no GPU

The model is in decoder.py.
"""

import argparse
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from decoder import PAGE_SIZE, Batch, Decoder
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from opstrata.core import inductor_partition_rule_context
from opstrata.kernels import paged_attention, sample, varlen_attention


@dataclass
class Request:
    """A prompt and how to continue it. The engine fills in `output`."""

    prompt: list[int]
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop_token: int | None = None
    seed: int = 0
    output: list[int] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return len(self.output) >= self.max_tokens or self.output[-1:] == [self.stop_token]

    @property
    def pages_needed(self) -> int:
        return math.ceil((len(self.prompt) + self.max_tokens) / PAGE_SIZE)


@dataclass
class Sequence:
    """A request that is running. Its first `cached` tokens are in its `pages`."""

    request: Request
    pages: list[int]
    cached: int = 0

    @property
    def uncached(self) -> list[int]:
        return (self.request.prompt + self.request.output)[self.cached :]

    def uniform(self) -> float:
        """The number for its next token, which does not depend on what else is in the batch."""
        return random.Random(f"{self.request.seed} {len(self.request.output)}").random()


class Settings(NamedTuple):
    """The arguments of `sample`, with a row for each sequence."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    uniform: Tensor


Work = list[tuple[Sequence, list[int]]]  # The sequences of one step, each with its new tokens.


class Engine:
    """Serves requests in steps of at most `max_tokens` tokens, for at most `max_sequences`.

    On a GPU, a step that only decodes is the replay of a CUDA graph. With `compiled`, every step
    goes through torch.compile instead.
    """

    def __init__(
        self, model: Decoder, max_tokens: int = 64, max_sequences: int = 4, compiled: bool = False
    ) -> None:
        if not 1 <= max_sequences <= max_tokens:
            raise ValueError("a step needs room for a sequence, and for a token of each")
        self.model, self.device = model, model.head.device
        self.max_tokens, self.max_sequences = max_tokens, max_sequences
        self.waiting: deque[Request] = deque()
        self.running: list[Sequence] = []
        self.free_pages = list(range(model.pages))
        self.forward = torch.compile(model, fullgraph=True, dynamic=True) if compiled else model
        self.uses_graph = self.device.type == "cuda" and not compiled
        self.graph: torch.cuda.CUDAGraph | None = None

    def add(self, request: Request) -> None:
        """It may come at any time, and joins the batch once there is room."""
        if not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs a token in its prompt, and room for a new one")
        known = [*self.waiting, *(sequence.request for sequence in self.running)]
        if request.is_finished or any(each is request for each in known):
            raise ValueError("this request has been added before; make a new one")
        if not all(0 <= token < self.model.vocab for token in request.prompt):
            raise ValueError(f"a prompt's tokens must be below {self.model.vocab}")
        if request.pages_needed > self.model.pages:
            needed = request.pages_needed
            raise ValueError(f"this needs {needed} pages, and the cache has {self.model.pages}")
        self.waiting.append(request)

    def run(self, requests: list[Request]) -> list[list[int]]:
        """Serve these to their ends, and return their outputs."""
        for request in requests:
            self.add(request)
        while self.waiting or self.running:
            self.step()
        return [request.output for request in requests]

    @torch.no_grad()
    def step(self) -> None:
        """One forward pass. Each sequence whose prompt is then in the cache gains a token."""
        work = self.schedule()
        if not work:
            return
        if self.uses_graph and all(len(tokens) == 1 for _, tokens in work):
            with torch.cuda.device(self.device):  # A graph records the current GPU's work only.
                chosen = self.replay_decode(work)
        else:
            chosen = self.choose(*self.pack(work))
        for (sequence, tokens), token in zip(work, chosen.tolist(), strict=False):
            sequence.cached += len(tokens)
            if not sequence.uncached:
                sequence.request.output.append(token)
            if sequence.request.is_finished:
                self.running.remove(sequence)
                self.free_pages += sequence.pages

    def schedule(self) -> Work:
        """Admit what fits. Decodes go first, and chunks of prompts fill the rest of the step."""
        while self.waiting and len(self.running) < self.max_sequences:
            count = self.waiting[0].pages_needed
            if count > len(self.free_pages):
                break
            pages = [self.free_pages.pop() for _ in range(count)]
            self.running.append(Sequence(self.waiting.popleft(), pages))
        work, room = [], self.max_tokens
        for sequence in sorted(self.running, key=lambda each: not each.request.output):
            if tokens := sequence.uncached[:room]:
                work.append((sequence, tokens))
                room -= len(tokens)
        return work

    def pack(self, work: Work, padding: int = 0, columns: int = 0) -> tuple[Batch, Settings]:
        """The step as tensors, with so many more decodes that see and write nothing."""
        columns = columns or max(len(sequence.pages) for sequence, _ in work)
        tokens, positions, slots, table, lengths, settings = [], [], [], [], [], []
        for sequence, new in work:
            own = range(sequence.cached, sequence.cached + len(new))
            tokens += new
            positions += own
            slots += [sequence.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in own]
            table.append(sequence.pages + [-1] * (columns - len(sequence.pages)))
            lengths.append(own.stop)
            asked = sequence.request
            settings.append(
                (asked.temperature, asked.top_k, asked.top_p, asked.min_p, sequence.uniform())
            )
        for _ in range(padding):
            tokens.append(0)
            positions.append(0)
            slots.append(-1)
            table.append([-1] * columns)
            lengths.append(0)
            settings.append((0.0, 0, 1.0, 0.0, 0.0))

        def tensor(values, dtype=torch.int32) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=self.device)

        starts = None
        if len(tokens) > len(lengths):
            starts = tensor([0, *itertools.accumulate(len(new) for _, new in work)])
        batch = Batch(*map(tensor, (tokens, positions, slots, table, lengths)), starts)
        temperature, top_k, *others = zip(*settings, strict=True)
        floats = [tensor(values, torch.float32) for values in (temperature, *others)]
        return batch, Settings(floats[0], tensor(top_k), *floats[1:])

    def choose(self, batch: Batch, settings: Settings) -> Tensor:
        """Each sequence's next token."""
        if self.forward is self.model:
            return sample(self.model(batch), *settings)
        # Engines split the graph at attention, and put the pieces between into CUDA graphs.
        with inductor_partition_rule_context([paged_attention, varlen_attention]):
            return sample(self.forward(batch), *settings)

    def replay_decode(self, work: Work) -> Tensor:
        """A graph keeps its tensors, so the step is padded to their sizes and copied into them."""
        batch, settings = self.pack(work, self.max_sequences - len(work), self.model.pages)
        if self.graph is None:
            self.held = batch, settings
            self.choose(batch, settings)  # Compiles the kernels, which a capture must not.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=torch.cuda.Stream()):
                self.chosen = self.choose(batch, settings)
        for held, new in zip(itertools.chain(*self.held), (*batch, *settings), strict=True):
            if held is not None:
                held.copy_(new)
        self.graph.replay()
        return self.chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="*", default=["What is the capital of France?"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=32, help="the most tokens in an answer")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    source = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    chats = [[{"role": "user", "content": question}] for question in options.questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    sampling = {"temperature": options.temperature, "top_p": options.top_p}
    requests = [
        Request(prompt, options.steps, **sampling, stop_token=tokenizer.eos_token_id, seed=number)
        for number, prompt in enumerate(prompts)
    ]
    model = Decoder(source, pages=sum(request.pages_needed for request in requests))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    answers = Engine(model, compiled=options.compile).run(requests)
    for question, answer in zip(options.questions, answers, strict=True):
        print(f"> {question}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
