"""The engine of a party that is alone. Each "share" is the value itself, and nothing is sent or awaited."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from protocols.arrays import Array
from protocols.mpc.engine import Engine
from protocols.mpc.shared import Product, Shared
from protocols.sharing.field import Field, Shape


class PlainEngine(Engine):
    def __init__(self, name: str) -> None:
        nobody: Any = None
        super().__init__(0, [name], 0, nobody, lambda modulus, points, at, *, binary=False: [1])

    async def together(self, first: Callable[[], Awaitable[Any]], *others: Callable[[], Awaitable[Any]]) -> list[Any]:
        return [await each() for each in (first, *others)]

    async def broadcast(self, payload: bytes) -> list[bytes]:
        return [payload]

    async def deal(self, field: Field, own: Array | None, shape: Shape, dealers: int) -> list[Shared]:
        return [Shared.public(field, own) for _ in range(dealers)]

    async def reduce(self, product: Product, zeros: Sequence[Product] = ()) -> Shared:
        return Shared(product.field, product._shares, product.fraction_bits)

    async def truncate(self, values: Shared | Product, drop: int, bits: int) -> Shared:
        field = values.field
        return Shared.public(field, field.signed(field.integers(values._shares)) >> drop, values.fraction_bits - drop)

    async def quotients(self, values: Shared | Product, divisors: Array, bits: int) -> Shared:
        return Shared.public(values.field, values.field.integers(values._shares) // divisors)

    async def reveal(self, label: str, shared: Shared) -> Array:
        return shared.field.integers(shared._shares)
