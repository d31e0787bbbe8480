"""Adds secret numbers bit by bit, in a depth that grows with the logarithm of their width and of their count.

Full adders turn three numbers into two with the same sum (Wallace, 1964). Of the last two, each place either
*generates* a carry, or *propagates* one from below, or neither. Two neighbouring places act as one that does the same,
so a tree of them gives the carry out of the top. The first axis of a number holds its bits, the lowest first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeVar


class _Indexed(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Self: ...


_Bits = TypeVar("_Bits", bound=_Indexed)


class Gates(Protocol[_Bits]):
    """How an engine computes on secret bits. XOR is free in a binary field, and costs a product in a prime one."""

    async def both(self, left: _Bits, right: _Bits, /) -> _Bits:
        """AND, with broadcasting."""

    async def differ(self, left: _Bits, right: _Bits, /) -> _Bits:
        """XOR."""

    async def half_add(self, left: _Bits, right: _Bits, /) -> tuple[_Bits, _Bits]:
        """The sum bits and the carries."""

    async def full_add(self, first: _Bits, second: _Bits, third: _Bits, /) -> tuple[_Bits, _Bits]:
        """The sum bits and the carries."""

    def merge(self, left: _Bits, right: _Bits, /) -> _Bits:
        """OR, of bits that are never both set."""

    def zeros_like(self, bits: _Bits, /) -> _Bits: ...

    def concatenate(self, parts: Sequence[_Bits], /) -> _Bits:
        """Along the first axis."""


async def carry_out(gates: Gates[_Bits], generate: _Bits, propagate: _Bits) -> _Bits:
    """The carry out of the top place."""
    while len(generate) > 1:
        paired = len(generate) // 2 * 2
        low, high = slice(0, paired, 2), slice(1, paired, 2)
        passed_on = await gates.both(gates.concatenate([generate[low][None], propagate[low][None]]), propagate[high])
        generate = gates.concatenate([gates.merge(generate[high], passed_on[0]), generate[paired:]])
        propagate = gates.concatenate([passed_on[1], propagate[paired:]])
    return generate[0]


async def two_addends(gates: Gates[_Bits], addends: Sequence[_Bits], *, cyclic: bool = False) -> Sequence[_Bits]:
    """At most two numbers with the same sum as these, modulo 2**width, or if `cyclic` modulo 2**width − 1."""
    width = len(addends[0])
    while count := len(addends) // 3:
        thirds = [gates.concatenate(addends[at * count : (at + 1) * count]) for at in range(3)]
        sums, carries = await gates.full_add(*thirds)
        starts, nothing = range(0, count * width, width), gates.zeros_like(carries[:1])
        lowest = [carries[start + width - 1 : start + width] if cyclic else nothing for start in starts]
        addends = [
            *addends[3 * count :],
            *(sums[start : start + width] for start in starts),
            *(gates.concatenate([low, carries[at : at + width - 1]]) for low, at in zip(lowest, starts, strict=True)),
        ]
    return addends


async def top_bit_of_sum(gates: Gates[_Bits], addends: Sequence[_Bits]) -> _Bits:
    """Of numbers of one width, at least two bits, added modulo 2**width. In two's complement, that is the sign."""
    if len(addends := await two_addends(gates, addends)) == 1:
        return addends[0][-1]
    propagate, generate = await gates.half_add(*addends)
    return await gates.differ(propagate[-1], await carry_out(gates, generate[:-1], propagate[:-1]))
