"""One run of an NCCL call: start to trade its pieces, check that the ranks agree, and finish."""

import base64
import ctypes

import torch

from opstrata.emulator._distributed.collectives import Call
from opstrata.emulator._distributed.deadlock import Wait
from opstrata.emulator._distributed.faults import Place, raise_unless_allowed
from opstrata.emulator._distributed.groups import Group
from opstrata.emulator._distributed.regions import Region
from opstrata.emulator._distributed.terms import Terms, described, require_agreement, terms_with
from opstrata.emulator._distributed.transport.carrier import Finish
from opstrata.emulator._distributed.world import Trouble

# NCCL_BUFFSIZE's default. A larger send is taken to need its receive in order to end.
_BUFFERED_BYTES = 4 << 20
# A piece up to this size goes with the call's announcement, which saves gloo's round trip.
_ENCLOSED_BYTES = 64 << 10


class Exchange:
    """A `Transfer`. It reads its inputs as it starts, and then needs nothing more of this rank.

    Within it, ranks have their global numbers.
    """

    def __init__(self, group: Group, call: Call, place: Place) -> None:
        assert group.world is not None
        self._group, self._world, self._call, self._place = group, group.world, call, place
        self.targets = list(dict.fromkeys(call.receives.values()))
        self.is_buffered = call.name == "send" and all(
            each.reach <= _BUFFERED_BYTES for each in call.sends.values()
        )
        shares = {region: self._share(region) for region in set(call.sends.values())}
        pieces = {group.ranks[peer]: shares[region] for peer, region in call.sends.items()}
        self._buffers = {
            group.ranks[peer]: torch.empty(region.numel, dtype=region.dtype, device="cpu")
            for peer, region in sorted(call.receives.items())
        }
        self._moves: list[tuple[int, Finish]] = []
        self._lost: int | None = None  # A rank that gloo could not reach.

        text = f"{described(group, call)} at {place}"
        peers = range(group.size) if call.peer is None else [call.peer]
        self._terms = {group.ranks[peer]: terms_with(peer, call, text) for peer in peers}
        letters = {
            peer: (terms, self._enclosure(peer, pieces.get(peer)))
            for peer, terms in self._terms.items()
        }
        channel, awaited = _channels(group, call)
        number = self._world.announce(channel, text, letters)
        self._wait = Wait(awaited, number, list(self._terms), text, is_on_host=False)
        self._start_moves(f"{min(channel, awaited)} {number}", pieces)

    def _share(self, region: Region) -> torch.Tensor:
        values, reduction = region.read().view(-1), self._call.reduction
        return values if reduction is None else reduction.prepared(values, self._group.size)

    def _is_enclosed(self, peer: int, piece: torch.Tensor) -> bool:
        return piece.nbytes <= (0 if peer == self._world.rank else _ENCLOSED_BYTES)

    def _enclosure(self, peer: int, piece: torch.Tensor | None) -> str:
        if piece is None or not self._is_enclosed(peer, piece):
            return ""
        return base64.b64encode(ctypes.string_at(piece.data_ptr(), piece.nbytes)).decode()

    def _start_moves(self, label: str, pieces: dict[int, torch.Tensor]) -> None:
        carrier = self._world.carrier
        for move, tensors in ((carrier.receive, self._buffers), (carrier.send, pieces)):
            for peer, tensor in tensors.items():
                try:
                    if not self._is_enclosed(peer, tensor):
                        self._moves.append((peer, move(peer, label, tensor)))
                except RuntimeError:
                    self._lost = peer

    def is_ready(self) -> bool:
        return self._world.is_settled(self._group.key, self._wait)

    def finish(self) -> list[tuple[Region, torch.Tensor]]:
        try:
            self._meet()
            self._finish_moves()
        except Trouble as trouble:
            self._world.abandoned += self._moves
            raise_unless_allowed(trouble, self._call.name, self._place)
            return []
        pieces = list(self._buffers.values())
        if self._call.reduction is not None and pieces:
            return [(self.targets[0], self._call.reduction.combined(pieces))]
        regions = [region for _, region in sorted(self._call.receives.items())]
        return list(zip(regions, pieces, strict=True))

    def _meet(self) -> None:
        world = self._world
        world.wait_for(self._group.key, self._wait)
        letters = {peer: world.take_letter(self._wait, peer) for peer in self._terms}
        for peer, (terms, enclosure) in letters.items():
            require_agreement(world.rank, self._terms[peer], peer, Terms(*terms))
            if enclosure:
                buffer = self._buffers[peer]
                ctypes.memmove(buffer.data_ptr(), base64.b64decode(enclosure), buffer.nbytes)

    def _finish_moves(self) -> None:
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
