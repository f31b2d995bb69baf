"""Asking the NVIDIA driver what it has, so that a failure comes with its cause."""

import ctypes
import sys
from typing import NamedTuple

from cnewscls.errors import DeviceError

CUDA_12_BUILDS = "the CUDA 12 builds: pip install 'onnxruntime-gpu[cuda,cudnn]==1.26.*' 'torch==2.10.*'"
CPU_BUILD_REMEDIES = {
    "onnxruntime": (
        "Run: pip uninstall onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
    ),
    "torch": "Replace it with a CUDA build from PyTorch's own index: on Windows, pip's default has no CUDA",
}
OLDEST_FOR_CUDA_13 = (7, 5)  # the compute capability of a T4
_CAPABILITY_ATTRIBUTES = (75, 76)  # the driver's numbers for its major and minor parts


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, ...]


class Driver(NamedTuple):
    cuda_major: int
    gpus: tuple[Gpu, ...]


def find_driver() -> Driver:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DeviceError("no NVIDIA driver is installed") from None
    if code := library.cuInit(0):
        raise DeviceError(f"the NVIDIA driver finds no usable GPU (CUDA error {code})")

    def number(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    gpus, name = [], ctypes.create_string_buffer(256)
    for index in range(number("cuDeviceGetCount")):
        device = number("cuDeviceGet", index)
        library.cuDeviceGetName(name, len(name), device)
        capability = tuple(number("cuDeviceGetAttribute", part, device) for part in _CAPABILITY_ATTRIBUTES)
        gpus.append(Gpu(name.value.decode(), capability))
    return Driver(number("cuDriverGetVersion") // 1000, tuple(gpus))


def check_gpu(index: int, library: str, built_for: str | None) -> Gpu:
    """`built_for` is the CUDA version of the installed library, or None for its CPU build."""
    driver = find_driver()
    if index >= len(driver.gpus):
        raise DeviceError(f"there is no GPU {index}; the driver sees {len(driver.gpus)}")
    if not built_for:
        raise DeviceError(f"the installed {library} is the CPU build. {CPU_BUILD_REMEDIES[library]}")
    gpu, major = driver.gpus[index], int(built_for.split(".")[0])
    if major >= 13 and gpu.capability < OLDEST_FOR_CUDA_13:
        raise DeviceError(
            f"{library} is built for CUDA {built_for}, which has no code for a {gpu.name} with any driver. "
            f"Install {CUDA_12_BUILDS}"
        )
    if driver.cuda_major < major:
        raise DeviceError(
            f"the driver supports CUDA {driver.cuda_major}, but {library} is built for {built_for}. "
            f"Update the driver to 580 or newer, or install {CUDA_12_BUILDS}"
        )
    return gpu
