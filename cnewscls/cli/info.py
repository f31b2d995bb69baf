"""`cnewscls info`."""

import dataclasses
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cnewscls import __version__
from cnewscls.cli.options import json_option, model_option
from cnewscls.cli.terminal import print_json, printable
from cnewscls.errors import DeviceError, first_line

Facts = dict[str, Any]
_SCORES = "accuracy {accuracy:.2%}, macro F1 {macro_f1:.2%}, {rows:,} rows"


@click.command("info")
@model_option
@json_option
def command(model: str, as_json: bool) -> None:
    """Show a model's facts, and whether CUDA works here.

    Checks the model's files, and runs it on the first card. Without a model,
    it tries a tiny network.

    \b
    Example:
      cnewscls info --model model
    """
    from cnewscls import bundle

    named = click.get_current_context().get_parameter_source("model") is ParameterSource.COMMANDLINE
    found = _model_facts(Path(model)) if named or Path(model, bundle.MANIFEST).exists() else None
    machine = _machine_facts()
    cuda = _cuda_facts(Path(model) if found and "fp32" in found["exports"] else None)
    if as_json:
        print_json({"model": found, "machine": machine, "cuda": cuda}, indent=2)
        return
    lines = _model_lines(found) if found else {"Model": f"none in {model}. `cnewscls train` makes one."}
    for name, value in (lines | _machine_lines(machine, cuda)).items():
        click.echo(f"{name:<18}{printable(value)}")


def _model_facts(folder: Path) -> Facts:
    from cnewscls import bundle

    manifest = bundle.read_manifest(folder)
    bundle.verify(folder, manifest.files)
    exports = {}
    for precision, hashes in manifest.exports.items():
        bundle.verify(folder, hashes)
        size = sum((folder / name).stat().st_size for name in manifest.files | hashes)
        exports[precision] = {"bytes": size, "hash": manifest.model_hash(precision)}
    kept = ("labels", "text_columns", "clean", "stages", "rates", "metrics", "settings")
    content = dataclasses.asdict(manifest)
    about = {"folder": str(folder), "architecture": manifest.architecture, "exports": exports}
    return about | {name: content[name] for name in kept}


def _machine_facts() -> Facts:
    from cnewscls.settings.machine import cache_folder, usable_cores

    versions = {"cnewscls": __version__, "python": platform.python_version()}
    for name in ("onnxruntime-gpu", "onnxruntime", "torch"):
        if version := _installed(name):
            versions[name] = version
    return {"versions": versions, "cores": usable_cores(), "cache": str(cache_folder())}


def _installed(name: str) -> str | None:
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name=name)), None)


def _cuda_facts(exported: Path | None) -> Facts:
    from cnewscls.inference import cuda

    try:
        driver = cuda.find_driver()
    except DeviceError as error:
        failed = {"works": False, "reason": str(error)}
        return {"driver_cuda": None, "cards": [], "inference": failed, "training": failed}

    def inference() -> None:
        from cnewscls.inference.probe import try_inference

        try_inference(exported)

    def training() -> None:
        if not _installed("torch"):
            raise DeviceError("torch is not installed")
        from cnewscls.training.probe import try_training

        try_training(driver.cuda_major)

    # Inference comes first: `classify` never has torch's libraries loaded to lean on.
    tried = {"inference": _outcome(inference), "training": _outcome(training)}
    return {"driver_cuda": driver.cuda_major, "cards": list(driver.cards)} | tried


def _outcome(attempt: Callable[[], None]) -> Facts:
    try:
        attempt()
    except DeviceError as error:
        return {"works": False, "reason": first_line(error).removeprefix("--device cuda does not work: ")}
    return {"works": True, "reason": None}


def _model_lines(model: Facts) -> dict[str, str]:
    lines = {
        "Model": f"{model['folder']} ({model['architecture']})",
        "Labels": ", ".join(model["labels"]),
        "Text columns": ", ".join(model["text_columns"]) or "none recorded",
        "Cleaning": "on" if model["clean"] else "off",
    }
    for stage in model["stages"]:
        lines[f"{stage['kind'].capitalize()} stage"] = _describe(stage)
    for split, scores in model["metrics"].items():
        if isinstance(scores, dict) and "accuracy" in scores:
            lines[f"Score, {split}"] = _SCORES.format(**scores)
    exports = [
        f"{name} ({export['bytes'] / 1e6:.1f} MB to serve)" for name, export in model["exports"].items()
    ]
    return lines | {"Exports": ", ".join(exports) or "none. Run `cnewscls export-onnx`."}


def _describe(stage: Facts) -> str:
    if stage["kind"] == "ngram":
        return f"characters and pairs of them, in {2 ** stage['bits']:,} buckets"
    sizes = "{layers}-layer {cell}, embedding {embedding_dim}, hidden {hidden_size}, vocabulary {words:,}"
    limits = "{segmenter} segmenter; reads the first {head_chars:,} and last {tail_chars:,} characters"
    return f"{sizes.format(**stage['shape'])}; {limits.format(**stage)}"


def _machine_lines(machine: Facts, cuda: Facts) -> dict[str, str]:
    lines = {
        "Versions": ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        "Cores": str(machine["cores"]),
        "Cache": machine["cache"],
    }
    if cuda["cards"]:
        lines["Cards"] = f"{', '.join(cuda['cards'])} (the driver supports CUDA {cuda['driver_cuda']})"
    for use in ("inference", "training"):
        lines[f"CUDA {use}"] = "works" if cuda[use]["works"] else f"does not work: {cuda[use]['reason']}"
    return lines
