"""What two ranks must agree on in a call, and the words for it when they do not."""

from typing import NamedTuple

from opstrata.emulator._base.findings import Kind
from opstrata.emulator._distributed.collectives import Call
from opstrata.emulator._distributed.groups import Group
from opstrata.emulator._distributed.regions import Region
from opstrata.emulator._distributed.world import Trouble


class Terms(NamedTuple):
    """What one rank tells another of its call. `collective` is None in a send or a receive."""

    text: str
    collective: str | None
    reduce_op: str | None
    root: int | None
    sends: str
    expects: str


def terms_with(peer: int, call: Call, text: str) -> Terms:
    """`peer` is a rank of the group."""
    collective = call.name if call.peer is None else None
    reduce_op = None if call.reduction is None else call.reduction.name
    sends, expects = _amount(call.sends.get(peer)), _amount(call.receives.get(peer))
    return Terms(text, collective, reduce_op, call.root, sends, expects)


def _amount(region: Region | None) -> str:
    if region is None:
        return "nothing"
    return f"{region.numel} of {str(region.dtype).removeprefix('torch.')}"


def described(group: Group, call: Call) -> str:
    """Such as "reduce(SUM, root 1) in the default group"."""
    details = [call.reduction.name] if call.reduction else []
    if call.root is not None:
        details.append(f"root {group.ranks[call.root]}")
    if call.peer is not None:
        details.append(f"{'to' if call.sends else 'from'} rank {group.ranks[call.peer]}")
    return f"{call.name}({', '.join(details)}) in {group.title}"


def require_agreement(rank: int, terms: Terms, peer: int, theirs: Terms) -> None:
    """Both ranks raise `Trouble` in the same words."""
    if rank > peer:
        rank, terms, peer, theirs = peer, theirs, rank, terms
    if difference := _difference(rank, terms, peer, theirs):
        calls = f"rank {rank} calls {terms.text}, and rank {peer} calls {theirs.text}"
        raise Trouble(Kind.COLLECTIVE_MISMATCH, f"{calls}: {difference}")


def _difference(rank: int, terms: Terms, peer: int, theirs: Terms) -> str | None:
    if terms.collective != theirs.collective:
        return (
            "the collectives differ. Every rank must make the same calls in the same order, even "
            "when it has nothing to do"
        )
    if terms.reduce_op != theirs.reduce_op:
        return "the reduce ops differ"
    if terms.root != theirs.root:
        return "the roots differ"
    if terms.sends != theirs.expects:
        return f"rank {rank} sends {terms.sends}, where rank {peer} expects {theirs.expects}"
    if theirs.sends != terms.expects:
        return f"rank {peer} sends {theirs.sends}, where rank {rank} expects {terms.expects}"
    return None
