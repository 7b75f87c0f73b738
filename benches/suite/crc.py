"""CRC-32C, which the standard library lacks."""

from __future__ import annotations

from functools import cache

POLYNOMIAL = 0x11EDC6F41
MIRROR = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def table_entry(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


TABLE = [table_entry(byte) for byte in range(256)]


def crc32c(data: bytes) -> int:
    if len(data) > 1024:
        return by_division(data)
    crc = 0xFFFFFFFF
    for byte in data:
        crc = TABLE[crc & 0xFF ^ byte] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def by_division(data: bytes) -> int:
    """Treats the data as one polynomial. Big integers are much faster than a loop over bytes."""
    message = (int.from_bytes(data.translate(MIRROR)) << 32) ^ (0xFFFFFFFF << 8 * len(data))
    return int(f"{remainder(message):032b}"[::-1], 2) ^ 0xFFFFFFFF


def remainder(value: int) -> int:
    while value.bit_length() > 128:
        cut = 1 << ((value.bit_length() - 33).bit_length() - 1)
        value = product(value >> cut, power_of_x(cut)) ^ (value & (1 << cut) - 1)
    while value.bit_length() > 32:
        value ^= POLYNOMIAL << value.bit_length() - 33
    return value


def product(large: int, small: int) -> int:
    total = 0
    for bit in range(32):
        if small >> bit & 1:
            total ^= large << bit
    return total


@cache
def power_of_x(exponent: int) -> int:
    """The remainder of x to `exponent`, which is a power of two."""
    if exponent == 1:
        return 2
    root = power_of_x(exponent // 2)
    return remainder(product(root, root))
