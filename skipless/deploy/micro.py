"""The arena that TFLite Micro needs for a file, on a chip with no NPU."""

import importlib.util
import re
import subprocess
import sys

# It prints its figures from C, and aborts on an operator that it lacks.
_ALLOCATE = """
import sys
from tflite_micro.python.tflite_micro.runtime import Interpreter
Interpreter.from_bytes(sys.stdin.buffer.read(), arena_size=2**30).print_allocations()
"""


def arena_bytes(tflite: bytes) -> int | None:
    """None where its package has no build, or it cannot run the file."""
    if importlib.util.find_spec("tflite_micro") is None:
        return None
    done = subprocess.run([sys.executable, "-P", "-c", _ALLOCATE], input=tflite, capture_output=True, check=False)
    total = re.search(rb"Arena allocation total (\d+)", done.stderr + done.stdout)
    return int(total[1]) if total and not done.returncode else None
