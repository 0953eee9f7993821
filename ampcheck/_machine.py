"""This machine's cores and GPUs, and how a child process is held to its share of them."""

import os
import shutil
import subprocess

LIBRARY_DEFAULT = 0  # as a number of threads: no limit of ours

# OpenMP, which PyTorch and Paddle use; the BLAS libraries; XLA.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC")

# Or glibc gives each freed array back to the system, and faults its pages in again for the next.
# Dask's workers ask for just that, which makes a sweep six times slower.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}


def cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1


def limited_to(threads: int) -> dict[str, str]:
    return dict.fromkeys(_THREAD_VARIABLES, str(threads)) if threads else {}


def threads_in_environment() -> int | None:
    text = os.environ.get("OMP_NUM_THREADS", "")
    return int(text) if text.isdecimal() else None


def usual_threads(is_users_kernel: bool) -> int:
    """The default: one for a library's op, whose sums depend on it, and more to show a race."""
    return threads_in_environment() or (LIBRARY_DEFAULT if is_users_kernel else 1)


def visible_gpus() -> list[str]:
    """The GPUs, as CUDA_VISIBLE_DEVICES names them. Asking CUDA would load it here."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name]
    if not (tool := shutil.which("nvidia-smi")):
        return []
    ran = subprocess.run(
        [tool, "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return ran.stdout.split() if ran.returncode == 0 else []
