"""Compiles loops over unsigned integers of any length to machine code, with LLVM.

LLVM has integer types of every length, and turns their arithmetic into that of the processor's words. A kernel is
written here as a Python function of `Unsigned` values, which is run once to emit its instructions. Each value knows the
most that it can be, and each result gets a type that holds it, so nothing overflows. Only a loop's running total must
be given its bound. A value may also be a vector with one number in each of `LANES`, for the processor's SIMD
instructions. A kernel compiles in hundredths of a second, so nothing is kept on disk.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cffi
from llvmlite import binding, ir

from protocols.errors import Unavailable

WORD_BITS, LANES = 64, 4
_WORD, _BYTE, _POINTER = ir.IntType(WORD_BITS), ir.IntType(8), ir.PointerType()
_ffi = cffi.FFI()
address = _ffi.from_buffer
"""Of a contiguous array or of bytes, for a kernel's `Memory`. It keeps them alive."""
_engines: list[Any] = []  # which own the machine code

try:
    binding.check_jit_execution()
except OSError:
    raise Unavailable(
        "A member's system forbids the machine code in which smpc computes on shares. Its operator must let the daemon "
        "make memory executable: leave out systemd's MemoryDenyWriteExecute, or allow SELinux's execmem."
    ) from None
binding.initialize_native_target()
binding.initialize_native_asmprinter()


def _holding(most: int) -> Any:
    return ir.IntType(max(-(-most.bit_length() // WORD_BITS), 1) * WORD_BITS)


@dataclass(frozen=True)
class Unsigned:
    code: Any
    """The builder of the kernel's instructions."""
    value: Any
    most: int

    def constant(self, number: int) -> Unsigned:
        return Unsigned(self.code, self._alike(_holding(number))(number), number)

    def _alike(self, kind: Any) -> Any:
        return ir.VectorType(kind, LANES) if isinstance(self.value.type, ir.VectorType) else kind

    def as_type(self, kind: Any) -> Any:
        own = getattr(self.value.type, "element", self.value.type)
        return (self.code.zext if kind.width > own.width else self.code.trunc)(self.value, self._alike(kind))

    def in_lanes(self) -> Unsigned:
        """The same number in each. It stays as short as it can, so that LLVM sees which products are short."""
        kind = ir.VectorType(own := ir.IntType(32) if self.most < 1 << 32 else self.value.type, LANES)
        first = self.code.insert_element(kind(None), self.as_type(own), _WORD(0))
        spread = self.code.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(0))
        return Unsigned(self.code, spread, 0).known_below(self.most + 1)

    def _apply(self, name: str, other: Unsigned | int, most: Callable[[int, int], int]) -> Unsigned:
        other = self.constant(other) if isinstance(other, int) else other
        bound = most(self.most, other.most)
        kind = _holding(max(bound, self.most, other.most))
        result = getattr(self.code, name)(self.as_type(kind), other.as_type(kind))
        return Unsigned(self.code, result, bound).known_below(bound + 1)

    def known_below(self, limit: int) -> Unsigned:
        return Unsigned(self.code, self.as_type(_holding(limit - 1)), limit - 1)

    def __add__(self, other: Unsigned | int) -> Unsigned:
        return self._apply("add", other, lambda one, other: one + other)

    def __sub__(self, other: Unsigned | int) -> Unsigned:
        """Of a number that is no larger."""
        return self._apply("sub", other, lambda one, _: one)

    def __mul__(self, other: Unsigned | int) -> Unsigned:
        return self._apply("mul", other, lambda one, other: one * other)

    def __and__(self, other: Unsigned | int) -> Unsigned:
        return self._apply("and_", other, min)

    def __lshift__(self, bits: int) -> Unsigned:
        return self._apply("shl", bits, lambda one, _: one << bits)

    def __rshift__(self, bits: Unsigned | int) -> Unsigned:
        """By fewer bits than the type has."""
        return self._apply("lshr", bits, lambda one, _: one >> bits if isinstance(bits, int) else one)

    def flipped_if(self, flag: Unsigned) -> Unsigned:
        """The complement within the bits that it can have, if `flag` is 1."""
        ones = (1 << self.most.bit_length()) - 1
        kind = _holding(ones)
        mask = self.code.and_(self.code.sext(flag.as_type(ir.IntType(1)), kind), kind(ones))
        return Unsigned(self.code, self.code.xor(self.as_type(kind), mask), ones)

    def if_below(self, limit: Unsigned | int, then: Unsigned, otherwise: Unsigned) -> Unsigned:
        limit = self.constant(limit) if isinstance(limit, int) else limit
        most, own = max(then.most, otherwise.most), _holding(max(self.most, limit.most))
        below, kind = self.code.icmp_unsigned("<", self.as_type(own), limit.as_type(own)), _holding(most)
        return Unsigned(self.code, self.code.select(below, then.as_type(kind), otherwise.as_type(kind)), most)

    def repeat(self, step: Callable[[Unsigned, Unsigned], Unsigned], total: Unsigned, most: int) -> Unsigned:
        """Loops so many times, at least once, with `total = step(index, total)`. The total never exceeds `most`."""
        code, kind = self.code, _holding(most)
        first, before, body = total.as_type(kind), code.block, code.append_basic_block()
        code.branch(body)
        code.position_at_end(body)
        index, running = code.phi(_WORD), code.phi(first.type)
        last = step(Unsigned(code, index, self.most), Unsigned(code, running, most)).as_type(kind)
        following = code.add(index, _WORD(1))
        for phi, start, again in (index, _WORD(0), following), (running, first, last):
            phi.add_incoming(start, before)
            phi.add_incoming(again, code.block)
        code.cbranch(code.icmp_unsigned("<", following, self.value), body, after := code.append_basic_block())
        code.position_at_end(after)
        return Unsigned(code, last, most)

    def each(self, step: Callable[[Unsigned], Any]) -> None:
        """Loops so many times, at least once."""
        self.repeat(lambda index, nothing: (step(index), nothing)[1], self.constant(0), 0)


@dataclass(frozen=True)
class Memory:
    """An address. Nothing checks what is read or written there: the kernel's caller answers for the lengths."""

    code: Any
    value: Any

    def at(self, index: Unsigned, stride: Unsigned | int = 1) -> Memory:
        offset = self.code.mul(index.value, _WORD(stride) if isinstance(stride, int) else stride.value)
        return Memory(self.code, self.code.gep(self.value, [offset], source_etype=_BYTE))

    def read(self, length: int, *, lanes: bool = False) -> Unsigned:
        """So many bytes, as the little-endian processor stores an integer. For `lanes`, one after the other."""
        kind = ir.IntType(8 * length)
        value = self.code.load(self.value, align=1, typ=ir.VectorType(kind, LANES) if lanes else kind)
        return Unsigned(self.code, value, 0).known_below(1 << 8 * length)

    def write(self, number: Unsigned, length: int) -> None:
        self.code.store(number.as_type(ir.IntType(8 * length)), self.value, align=1)


class Addresses(Memory):
    """A list of addresses."""

    def __getitem__(self, index: Unsigned) -> Memory:
        return Memory(self.code, self.code.load(self.at(index, 8).value, typ=_POINTER))


_C_TYPES = {"Unsigned": "uint64_t", "Memory": "char *", "Addresses": "char **"}
COUNT_LIMIT = 1 << 40
"""Above every integer that a kernel is called with."""


def compiled(kernel: Callable[..., None]) -> Callable[..., None]:
    """The kernel as machine code. Its annotations say which arguments are integers and which are addresses."""
    kinds = [each.annotation for each in inspect.signature(kernel).parameters.values()]
    signature = ir.FunctionType(ir.VoidType(), [_WORD if kind == "Unsigned" else _POINTER for kind in kinds])
    function = ir.Function(module := ir.Module(), signature, "kernel")
    code = ir.IRBuilder(function.append_basic_block())

    def argument(kind: str, value: Any) -> Unsigned | Memory:
        if kind == "Unsigned":
            return Unsigned(code, value, COUNT_LIMIT - 1)
        return Memory(code, value) if kind == "Memory" else Addresses(code, value)

    kernel(*map(argument, kinds, function.args))
    code.ret_void()
    machine = binding.Target.from_default_triple().create_target_machine(opt=1, jit=True)
    _engines.append(engine := binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine))
    engine.finalize_object()
    native: Callable[..., None] = _ffi.cast(
        f"void (*)({', '.join(_C_TYPES[kind] for kind in kinds)})", engine.get_function_address("kernel")
    )
    return native
