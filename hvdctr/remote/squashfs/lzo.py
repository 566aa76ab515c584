"""An LZO1X decoder, for images that enroot made, on nodes without liblzo2.

The stream format is described in the Linux kernel's Documentation/staging/lzo.rst.
"""

from typing import Tuple


def _length(data: bytes, at: int, code: int, mask: int) -> Tuple[int, int]:
    """A length held in an opcode's low bits, where zero means that more bytes follow."""
    if code & mask:
        return code & mask, at
    total = mask
    while data[at] == 0:
        total += 255
        at += 1
    return total + data[at], at + 1


def decompress(data: bytes, limit: int) -> bytes:
    """Raises ValueError or IndexError on a damaged stream."""
    out = bytearray()
    at = literals = 0  # `literals` is how many were copied last: it gives the opcodes below 16 their meaning
    if data[0] > 17:
        literals = data[0] - 17
        at = 1 + literals
        out += data[1:at]
    while len(out) <= limit:
        code = data[at]
        at += 1
        if code < 16 and not literals:
            literals, at = _length(data, at, code, 15)
            literals += 3
        else:
            if code >= 64:
                count, distance, literals = (code >> 5) + 1, (data[at] << 3) + (code >> 2 & 7) + 1, code & 3
                at += 1
            elif code >= 16:
                count, at = _length(data, at, code, 31 if code >= 32 else 7)
                word = data[at] | data[at + 1] << 8
                at += 2
                count, literals = count + 2, word & 3
                distance = (word >> 2) + (1 if code >= 32 else 16384 + ((code & 8) << 11))
                if code < 32 and distance == 16384:
                    if at < len(data):  # an end marker that is not at the end
                        break
                    return bytes(out)
            else:
                count, base = (3, 2049) if literals > 3 else (2, 1)
                distance, literals = (data[at] << 2) + (code >> 2) + base, code & 3
                at += 1
            start = len(out) - distance
            if start < 0 or count > limit:
                break
            piece = out[start : start + count]
            out += piece if distance >= count else (piece * (count // distance + 1))[:count]
        out += data[at : at + literals]
        at += literals
    raise ValueError("damaged LZO data")
