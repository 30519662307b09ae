"""`old_system.py landlock|nothing ARGS` runs `python ARGS` on a kernel that has only that much."""

import ctypes
import errno
import os
import struct
import sys

SECCOMP, LANDLOCK = {"x86_64": 317, "aarch64": 277}[os.uname().machine], 444
steps = [(0x20, 0, 0, 0)]
for number in [SECCOMP] if sys.argv[1] == "landlock" else [SECCOMP, LANDLOCK]:
    steps += [(0x15, 0, 1, number), (0x06, 0, 0, 0x00050000 | errno.ENOSYS)]
steps.append((0x06, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
assert libc.prctl(*map(ctypes.c_ulong, (38, 1, 0, 0, 0))) == 0
assert libc.prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
