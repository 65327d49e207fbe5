"""One sentence for each failure that is not a fault of skipless."""

import errno
import re

from skipless.errors import InputError, first_line

# PyTorch on a CPU and ONNX Runtime have no class for this.
_NO_MEMORY = re.compile(r"(can't|cannot|failed to) allocate memory|out of memory|bad_alloc", re.IGNORECASE)


def explained(error: Exception) -> str | None:
    reason = _memory(error) or _reason(error)
    return reason and " ".join([reason, *(note for note in getattr(error, "__notes__", ()) if "`resume" in note)])


def _memory(error: BaseException | None) -> str | None:
    """Memory can run out under any check, which would then blame the input."""
    if error is None:
        return None
    if isinstance(error, MemoryError) or (not isinstance(error, InputError) and _NO_MEMORY.search(str(error))):
        return (
            f"Memory ran out ({first_line(error)}). Free some, or give a smaller --input-size or model, or in "
            "training a smaller --batch-size."
        )
    return _memory(error.__cause__)


def _reason(error: Exception) -> str | None:
    if not isinstance(error, OSError):
        return str(error) if isinstance(error, InputError) else None
    cause = f"{f'{error.filename}: ' if error.filename else ''}{error.strerror or first_line(error)}"
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return f"{cause}. {'Make room on that disk' if full else 'Check that it is there, and its permissions'}."
