"""Whether torch really trains on a card here, found by taking one step on it."""

import torch

from cnewscls.bundle import Shape
from cnewscls.errors import DeviceError, first_line
from cnewscls.inference.cuda import CUDA_12_REMEDY
from cnewscls.networks.checkpoint import build_network


def try_training(driver_major: int) -> None:
    """Raises DeviceError with the cause."""
    check_build(driver_major, torch.version.cuda)
    take_step("cuda")


def check_build(driver_major: int, built_for: str | None) -> None:
    """`built_for` is the CUDA version of the installed torch, or None for its CPU build."""
    if not built_for:
        raise DeviceError("the installed torch is the CPU build. Replace it with a CUDA build")
    if driver_major < int(built_for.split(".")[0]):
        raise DeviceError(
            f"the driver supports CUDA {driver_major}, but torch is built for {built_for}. {CUDA_12_REMEDY}"
        )


def take_step(device: str) -> None:
    shape = Shape(
        "textrnn", "lstm", layers=1, embedding_dim=8, hidden_size=8, projection=0, words=4, labels=2
    )
    try:
        network = build_network(shape).to(device)
        loss = network(torch.tensor([[2, 3], [2, 0]], device=device), torch.tensor([2, 1])).sum()
        loss.backward()
        loss.item()  # waits for the card, whose errors come late
    except (RuntimeError, AssertionError) as error:
        raise DeviceError(f"torch failed: {first_line(error)}") from error
