"""One run of an NCCL call: start to trade its pieces, check that the ranks agree, and finish."""

from typing import NamedTuple

import torch

from opstrata.emulator._base.findings import Kind
from opstrata.emulator._distributed.carrier import Finish
from opstrata.emulator._distributed.collectives import Call
from opstrata.emulator._distributed.deadlock import Wait
from opstrata.emulator._distributed.faults import Place, raise_unless_allowed
from opstrata.emulator._distributed.groups import Group
from opstrata.emulator._distributed.regions import Region
from opstrata.emulator._distributed.world import Trouble

# NCCL_BUFFSIZE's default. A larger send is taken to need its receive in order to end.
_BUFFERED_BYTES = 4 << 20


class _Terms(NamedTuple):
    """What one rank tells another of its call."""

    text: str
    name: str
    reduce_op: str | None
    root: int | None
    sends: str
    expects: str


class Exchange:
    """A `Transfer`. It reads its inputs as it starts, and then needs nothing more of this rank."""

    def __init__(self, group: Group, call: Call, place: Place) -> None:
        assert group.world is not None
        self._group, self._world, self._call, self._place = group, group.world, call, place
        self.targets = list(dict.fromkeys(call.receives.values()))
        self.is_buffered = call.name == "send" and all(
            each.reach <= _BUFFERED_BYTES for each in call.sends.values()
        )
        channel, awaited = _channels(group, call)
        text = f"{_described(group, call)} at {place}"
        peers = range(group.size) if call.peer is None else [call.peer]
        self._terms = {group.ranks[peer]: _terms_with(peer, call, text) for peer in peers}
        self._buffers: dict[int, torch.Tensor] = {}
        self._moves: list[tuple[int, Finish]] = []
        self._lost: int | None = None  # A rank that gloo could not reach.

        number = self._world.announce(channel, text, self._terms)
        self._wait = Wait(awaited, number, list(self._terms), text, is_on_host=False)
        self._start(f"{min(channel, awaited)} {number}")

    def _start(self, label: str) -> None:
        call, ranks, carrier = self._call, self._group.ranks, self._world.carrier
        shares = {region: self._share(region) for region in set(call.sends.values())}
        for peer, region in sorted(call.receives.items()):
            self._buffers[peer] = torch.empty(region.numel, dtype=region.dtype, device="cpu")
        moves = [(carrier.receive, peer, buffer) for peer, buffer in self._buffers.items()]
        moves += [(carrier.send, peer, shares[region]) for peer, region in call.sends.items()]
        for move, peer, data in moves:
            try:
                self._moves.append((ranks[peer], move(ranks[peer], label, data)))
            except RuntimeError:
                self._lost = ranks[peer]

    def _share(self, region: Region) -> torch.Tensor:
        values, reduction = region.read().view(-1), self._call.reduction
        return values if reduction is None else reduction.prepared(values, self._group.size)

    def is_ready(self) -> bool:
        return self._world.is_settled(self._group.key, self._wait)

    def finish(self) -> list[tuple[Region, torch.Tensor]]:
        try:
            self._meet()
            self._move()
        except Trouble as trouble:
            self._world.abandoned.append(self._moves)
            raise_unless_allowed(trouble, self._call.name, self._place)
            return []
        if self._call.reduction is not None and self._buffers:
            return [(self.targets[0], self._call.reduction.combined([*self._buffers.values()]))]
        return [(self._call.receives[peer], buffer) for peer, buffer in self._buffers.items()]

    def _meet(self) -> None:
        world, call = self._world, self._call
        world.wait_for(self._group.key, self._wait)
        heard = {peer: _Terms(*world.take_terms(self._wait, peer)) for peer in self._terms}
        for peer, theirs in heard.items():
            (low, first), (high, second) = sorted([(world.rank, self._terms[peer]), (peer, theirs)])
            if difference := _difference(low, first, high, second, call.peer is not None):
                message = f"rank {low} calls {first.text}, and rank {high} calls {second.text}"
                raise Trouble(Kind.COLLECTIVE_MISMATCH, f"{message}: {difference}")

    def _move(self) -> None:
        for peer, finish in self._moves:
            try:
                finish()
            except RuntimeError:
                self._lost = peer
        if self._lost is not None:
            raise self._world.without(self._lost, self._wait, "ended before its bytes had moved")


def _channels(group: Group, call: Call) -> tuple[str, str]:
    """That of this call, and that of the calls that belong with it."""
    if call.peer is None:
        return group.key, group.key
    if call.sends:
        route = f"{group.key} {group.rank}>{call.peer}"
        return f"{route} send", f"{route} recv"
    route = f"{group.key} {call.peer}>{group.rank}"
    return f"{route} recv", f"{route} send"


def _terms_with(peer: int, call: Call, text: str) -> _Terms:
    reduce_op = call.reduction and call.reduction.name
    sends, expects = _amount(call.sends.get(peer)), _amount(call.receives.get(peer))
    return _Terms(text, call.name, reduce_op, call.root, sends, expects)


def _amount(region: Region | None) -> str:
    if region is None:
        return "nothing"
    return f"{region.numel} of {str(region.dtype).removeprefix('torch.')}"


def _described(group: Group, call: Call) -> str:
    """Such as "reduce(SUM, root 1) in the default group"."""
    details = [call.reduction.name] if call.reduction else []
    if call.root is not None:
        details.append(f"root {group.ranks[call.root]}")
    if call.peer is not None:
        details.append(f"{'to' if call.sends else 'from'} rank {group.ranks[call.peer]}")
    return f"{call.name}({', '.join(details)}) in {group.title}"


def _difference(low: int, first: _Terms, high: int, second: _Terms, is_pair: bool) -> str | None:
    advice = "Every rank must make the same calls in the same order, even with nothing to do"
    if first.name != second.name and not is_pair:
        return f"the collectives differ. {advice}"
    if first.reduce_op != second.reduce_op:
        return "the reduce ops differ"
    if first.root != second.root:
        return "the roots differ"
    for sender, sent, receiver, expected in (
        (low, first.sends, high, second.expects),
        (high, second.sends, low, first.expects),
    ):
        if sent != expected:
            return f"rank {sender} sends {sent}, where rank {receiver} expects {expected}"
    return None
