"""Say what an exception means: its status, one line for the table, and the user's frames."""

import errno
import re
import sysconfig
import traceback
from pathlib import Path
from typing import Any

from sweep.base.errors import BadInput, RunError, Unsupported

_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP|NCCL|Triton|cuDNN|cuBLAS)\b.{0,80}\bout of memory"
    r"|\bout of memory.{0,20}(CUDA|Tried to allocate)"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|Failed to CUDA (c|m)alloc"
    r"|CU[A-Z]+_(STATUS_)?(INTERNAL_ERROR_(DEVICE|HOST)_)?ALLOC(ATION)?_FAILED"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|Cannot allocate memory|DataLoader worker .* killed by signal: Killed",
    re.IGNORECASE | re.DOTALL,
)
_NO_TOOLCHAIN = ("InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton")
_NO_ATTENTION_KERNEL = re.compile(
    "No available kernel|No viable backend for scaled_dot_product_attention"
    "|(^|RuntimeError: )Invalid backend$"  # all that torch 2.11 says on a GPU
    "|scaled_dot_product_attention.*Invalid backend",  # as the compiler's dry run puts it
    re.DOTALL | re.MULTILINE,
)
_OTHER_ATTENTION = "This attention kernel cannot take these inputs; use attention=auto."
_BATCH_OF_ONE = "Expected more than 1 value per channel when training"
_NO_BATCH_NORM = {
    "status": "error",
    "message": "BatchNorm cannot train on a batch of one sample. Use a batch_size of 2 or more, "
    "and drop an epoch's last batch if it has only one.",
    "traceback": "",
}
# The second is compiled code's own check of its tensors.
_COMPILER_ERROR = re.compile(
    r"\btorch\._(?:dynamo|inductor)\.exc\.\w+: .*|AssertionError: expected size \d+==\d+, stride.*"
)
_OURS = str(Path(__file__).parents[1]) + "/"
_LIBRARIES = (_OURS, sysconfig.get_path("stdlib"), "<")
MOST_SKIPS_IN_A_ROW = 24  # an fp16 loss scale has fallen from 2**16 to 2**-8 by then
_MESSAGE_CHARACTERS, _TRACEBACK_CHARACTERS = 600, 20_000


class OverCap(RuntimeError):
    """The measured peak is above the cap."""


class Diverged(RuntimeError):
    """The loss is not finite, or fp16 skips its updates."""


class Stopped(RuntimeError):
    """`train` was asked to stop, and did."""


_STATUSES = {OverCap: "oom", Diverged: "diverged", Stopped: "interrupted"}


def _causes(error: BaseException) -> list[BaseException]:
    found, pending = [], [error]
    while pending:
        if (current := pending.pop()) not in found:
            found.append(current)
            inner = getattr(current, "inner_exception", None)
            linked = (current.__cause__, current.__context__, inner)
            grouped = current.exceptions if "ExceptionGroup" in type(current).__name__ else ()  # type: ignore[attr-defined]
            pending += [other for other in (*linked, *grouped) if isinstance(other, BaseException)]
    return found


def _is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError | OverCap)
        or type(error).__name__ == "OutOfMemoryError"  # a script's parent must not import torch
        or getattr(error, "errno", None) == errno.ENOMEM
        or (isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error))))
    )


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), "")[:_MESSAGE_CHARACTERS]


def describe(error: BaseException, phase: str) -> dict[str, Any]:
    """The record's fields for a trial that ended with `error`."""
    causes = _causes(error)
    if isinstance(error, BadInput | RunError):
        # A loader's worker puts its whole traceback before the message.
        message = str(error).rpartition("errors.BadInput: ")[2].strip()
        return {"status": "error", "message": message, "bad_input": isinstance(error, BadInput)}
    if isinstance(error, OverCap | Diverged | Stopped):
        return {"status": _STATUSES[type(error)], "message": str(error)}
    if memory := next(filter(_is_out_of_memory, causes), None):
        reason = _first_line(memory).split(" GPU ")[0] or type(memory).__name__
        return {"status": "oom", "message": f"Out of memory in {phase}: {reason}"}
    for cause in causes:
        if isinstance(cause, Unsupported) or type(cause).__name__ in _NO_TOOLCHAIN:
            return {"status": "unsupported", "message": _first_line(cause)}
        if _BATCH_OF_ONE in str(cause):
            return dict(_NO_BATCH_NORM)
        if _NO_ATTENTION_KERNEL.search(str(cause)):
            return {"status": "unsupported", "message": _OTHER_ATTENTION}
    message = f"{type(error).__name__}: {_first_line(error)}".removesuffix(": ")
    is_the_compilers = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
    if is_the_compilers or _COMPILER_ERROR.match(message):
        message, phase = f"Compiling failed. {message}", "compile"
    return {"status": "error", "message": message, "phase": phase, "traceback": _user_frames(error)}


def spares_the_process(fields: dict[str, Any]) -> bool:
    """Whether a trial that ended so is understood well enough for another to follow it."""
    return fields["status"] in ("ok", "oom", "unsupported") or fields.get("phase") == "compile"


def describe_output(output: str, phase: str) -> dict[str, Any] | None:
    """Like `describe`, from the end of a failed script's output. None: it is the script's fault."""
    for line in reversed(output.splitlines()):
        if _OUT_OF_MEMORY.search(line) or line.startswith("MemoryError"):
            reason = line.split(" GPU ")[0].partition("Error: ")[2] or line
            message = f"Out of memory in {phase}: {reason[:_MESSAGE_CHARACTERS]}"
            return {"status": "oom", "message": message}
    if _BATCH_OF_ONE in output:
        return dict(_NO_BATCH_NORM)
    if _NO_ATTENTION_KERNEL.search(output):
        return {"status": "unsupported", "message": _OTHER_ATTENTION}
    if errors := _COMPILER_ERROR.findall(output):
        message = f"Compiling failed. {errors[-1][:_MESSAGE_CHARACTERS]}"
        return {"status": "error", "message": message, "phase": "compile"}
    return None


def _user_frames(error: BaseException) -> str:
    """The traceback cut down to the user's own code, if it passes through any."""
    summary = traceback.TracebackException.from_exception(error)
    own = [
        frame
        for frame in summary.stack
        if not frame.filename.startswith(_LIBRARIES) and "-packages/" not in frame.filename
    ]
    if own:
        summary.stack = traceback.StackSummary.from_list(own)
    return "".join(summary.format())[-_TRACEBACK_CHARACTERS:]
