"""A seccomp filter under which package managers believe that they are root.

A user namespace without subordinate ids has one user, so chown to any other fails. The filter makes those calls
succeed and do nothing, which loses nothing: every file of a finished image is root's.
"""

import struct

from hvdctr.core.errors import HvdctrError

# The audit architecture, then the numbers of the chown calls and of setuid, setgid, setgroups and their relatives.
_CALLS = {
    "x86_64": (0xC000003E, (92, 93, 94, 260, 105, 106, 113, 114, 116, 117, 119)),
    "aarch64": (0xC00000B7, (54, 55, 143, 144, 145, 146, 147, 149, 159)),
}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_FIELD, _ARCHITECTURE_FIELD = 0, 4
_ALLOW, _ERRNO_ZERO = 0x7FFF0000, 0x00050000


def pretend_root_filter(architecture: str) -> bytes:
    if architecture not in _CALLS:
        raise HvdctrError(f"bwrap cannot build images on {architecture}", "build with Docker or enroot")
    audit, calls = _CALLS[architecture]
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_FIELD),
        (_JUMP_IF_EQUAL, 0, len(calls) + 1, audit),
        (_LOAD, 0, 0, _NUMBER_FIELD),
        *((_JUMP_IF_EQUAL, len(calls) - index, 0, number) for index, number in enumerate(calls)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _ERRNO_ZERO),
    ]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
