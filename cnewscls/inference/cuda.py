"""Asking the NVIDIA driver what it has, so that a failure comes with its cause."""

import ctypes
import sys
from dataclasses import dataclass

from cnewscls.errors import DeviceError

CUDA_12_REMEDY = (
    "Update the driver to 580 or newer, or install the CUDA 12 builds: "
    "pip install 'onnxruntime-gpu[cuda,cudnn]==1.26.*' 'torch==2.10.*'"
)


@dataclass(frozen=True)
class Driver:
    cuda_major: int
    gpus: tuple[str, ...]


def find_driver() -> Driver:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DeviceError("no NVIDIA driver is installed") from None
    if code := library.cuInit(0):
        raise DeviceError(f"the NVIDIA driver finds no usable GPU (CUDA error {code})")
    version, count, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    library.cuDriverGetVersion(ctypes.byref(version))
    library.cuDeviceGetCount(ctypes.byref(count))
    gpus = []
    for index in range(count.value):
        library.cuDeviceGetName(name, len(name), index)
        gpus.append(name.value.decode())
    return Driver(version.value // 1000, tuple(gpus))


def check_gpu(driver: Driver, index: int, built_for: str | None) -> None:
    """`built_for` is the CUDA version of the installed onnxruntime, or None for its CPU build."""
    if index >= len(driver.gpus):
        raise DeviceError(f"there is no GPU {index}; the driver sees {len(driver.gpus)}")
    if not built_for:
        raise DeviceError(
            "the installed onnxruntime is the CPU build. "
            "Run: pip uninstall onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    if driver.cuda_major < int(built_for.split(".")[0]):
        raise DeviceError(
            f"the driver supports CUDA {driver.cuda_major}, but onnxruntime is built for {built_for}. "
            + CUDA_12_REMEDY
        )
