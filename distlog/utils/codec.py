"""Encodes messages as MessagePack. Decoding checks the declared types and, unlike pickle, cannot run code."""

from collections.abc import Callable
from typing import Any

import msgspec


def encode(value: object, hook: Callable[[Any], Any] | None = None) -> bytes:
    """`hook` converts an object of a type that MessagePack lacks."""
    try:
        return msgspec.msgpack.encode(value, enc_hook=hook)
    except (OverflowError, UnicodeEncodeError):
        builtins = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=hook)
        return msgspec.msgpack.encode(_encodable(builtins))


def decoder(
    expected: Any, hook: Callable[[type, Any], Any] | None = None
) -> Callable[[bytes | memoryview], Any]:
    """Return a function that decodes the type `expected`, and raises ValueError for any other input."""
    # Lax mode reads back the integers that `encode` stored as strings.
    lax = msgspec.msgpack.Decoder(expected, strict=False, dec_hook=hook)

    def decode(payload: bytes | memoryview) -> Any:
        try:
            return lax.decode(payload)
        except msgspec.DecodeError as error:  # in some msgspec versions this is not a ValueError
            raise ValueError(str(error)) from None

    return decode


def _encodable(value: Any) -> Any:
    """Turn integers beyond 64 bits (FLOP counts) into strings, and escape text that is not UTF-8 (paths)."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) >= 2**63 else value
