"""Bytes on the wire: MessagePack, with plain numeric arrays as its one extension."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import msgpack
import numpy as np
from pydantic import TypeAdapter, ValidationError

from protocols.document import Document
from protocols.errors import ProtocolError, describe

_Message = TypeVar("_Message")
_DTYPES = {1: np.dtype("<f8"), 2: np.dtype("<i8"), 3: np.dtype("?")}
_CODES = {"f": 1, "i": 2, "b": 3}


@functools.cache
def _fields(kind: type[Document]) -> tuple[str, ...]:
    return tuple(kind.model_fields)


def _plain(value: Any) -> Any:
    if isinstance(value, Document):
        return {name: getattr(value, name) for name in _fields(type(value))}
    if isinstance(value, np.ndarray):
        code = _CODES[value.dtype.kind]
        return msgpack.ExtType(code, msgpack.packb((value.shape, value.astype(_DTYPES[code]).tobytes())))
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"{type(value).__name__} cannot be sent")


def _array(code: int, data: bytes) -> Any:
    shape, content = msgpack.unpackb(data)
    return np.frombuffer(content, _DTYPES[code]).reshape(shape)


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_plain)
    return packed


def unpack(data: bytes) -> Any:
    """The inverse of `pack`, with sequences as tuples."""
    try:
        return msgpack.unpackb(data, ext_hook=_array, use_list=False)
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException):
        raise ProtocolError("A message could not be decoded. Check that all members run the same version.") from None


def decode(kind: TypeAdapter[_Message], data: bytes) -> _Message:
    return validate(kind, unpack(data))


def validate(kind: TypeAdapter[_Message], content: Any) -> _Message:
    try:
        return kind.validate_python(content)
    except ValidationError as error:
        raise ProtocolError(
            f"A message is malformed ({describe(error)[:300]}). Check that all members run the same version."
        ) from None
