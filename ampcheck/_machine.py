"""This machine's cores and GPUs, and how a child process is held to its share of them."""

import os
import shutil
import subprocess

LIBRARYS_OWN = 0  # as a number of threads: no limit of ours

# OpenMP, which PyTorch and Paddle use; the BLAS libraries; XLA.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC")


def cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """glibc gives freed arrays back to the system, and then faults each page in again.

    It stops that for all sizes below the largest block that it has seen freed, up to 32 MiB.
    """
    bytes(31 * 2**20)


def limited_to(threads: int) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(threads)) if threads else {}


def threads_in_environment() -> int | None:
    text = os.environ.get("OMP_NUM_THREADS", "")
    return int(text) if text.isdecimal() else None


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Asking CUDA itself would load it into this process."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name]
    if not (tool := shutil.which("nvidia-smi")):
        return []
    ran = subprocess.run(
        [tool, "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return ran.stdout.split() if ran.returncode == 0 else []
