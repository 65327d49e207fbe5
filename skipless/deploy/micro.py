"""The arena that TFLite Micro needs for a file, on a chip with no NPU."""

import importlib.util
import subprocess
import sys
import tempfile

# Its own account leaves out what it needs while it plans, so the least arena that it accepts is searched for. Each try
# has a process of its own, as too small an arena can crash it.
_SEARCH = """
import math, os, sys
from tflite_micro.python.tflite_micro.runtime import Interpreter
content, low, high = sys.stdin.buffer.read(), 2**11, 2**30
Interpreter.from_bytes(content, arena_size=high)
while high > 1.005 * low:
    size = math.isqrt(low * high)
    if not os.fork():
        Interpreter.from_bytes(content, arena_size=size)
        os._exit(0)
    low, high = (size, high) if os.wait()[1] else (low, size)
print(high + 16)  # It aligns the arena's start.
"""


def arena_bytes(tflite: bytes) -> int | None:
    """None where its package has no build, or it cannot run the file."""
    if importlib.util.find_spec("tflite_micro") is None:
        return None
    with tempfile.TemporaryDirectory() as folder:  # For any core dump.
        done = subprocess.run(
            [sys.executable, "-c", _SEARCH], input=tflite, capture_output=True, cwd=folder, check=False
        )
    return None if done.returncode else int(done.stdout.split()[-1])
