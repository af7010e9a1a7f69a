"""Tells a compiler's refusal from a fault of the machine, and puts either into one line."""

import re
import traceback
from collections.abc import Iterator

# By their text, since Inductor's workers and torch_npu pass an error on as a string.
_REFUSAL = re.compile(
    "CompilationError|CompileTimeAssertionFailure|UnsupportedLanguageConstruct"
    "|OutOfResources|PTXASError"
)
_FAULT_OF_THE_MACHINE = re.compile(
    r"OSError|\[Errno|ImportError|ModuleNotFoundError|MemoryError|TimeoutExpired|SIGKILL"
    "|No space left|Disk quota|Permission denied|No such file|bad_alloc"
)


def is_refusal(error: BaseException) -> bool:
    """Whether the same kernel would fail to compile again, on a healthy machine too."""
    text = "".join(line for x in _chain(error) for line in traceback.format_exception_only(x))
    return bool(_REFUSAL.search(text)) and not _FAULT_OF_THE_MACHINE.search(text)


def summarise(error: BaseException) -> str:
    """Triton wraps the cause in the source of each calling function."""
    while error.__cause__:
        error = error.__cause__
    words = str(error).split()
    kept = words if len(words) <= 50 else [*words[:20], "...", *words[-30:]]
    return f"{type(error).__name__}: {' '.join(kept)}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
