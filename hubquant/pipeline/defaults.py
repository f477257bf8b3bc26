"""Chooses what the user has left open: the method behind `auto`, and the short evaluation before a push.

Neither default may fail a conversion that plain rounding without an evaluation would finish. So each falls back, with a
warning that says why. Only a plan whose types need importances or activation scales is refused instead.
`calibration/short_texts.py` decides how much text the defaults read.
"""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any

from msgspec import structs

from hubquant.calibration.batching import SAMPLES, SEQ_LEN
from hubquant.calibration.memory_estimates import Workload, free_host_memory, has_text_model
from hubquant.calibration.method import GPTQ, IMATRIX, RTN, Method
from hubquant.calibration.short_texts import (
    TextSize,
    download_seconds,
    seconds_allowed,
    text_for_gptq,
    text_for_importances,
    text_for_measuring,
)
from hubquant.errors import HubquantError, HubRefusedError, InputError, NotFiniteSourceError
from hubquant.methods.auto import Auto
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.writing.resources import Resources
from hubquant.quants.codec import SearchingCodec
from hubquant.registry import load_plugins
from hubquant.text import format_size, install_command, parse_size

NEEDS_INPUT_SCALES = "NVFP4 activations need scales, which are measured by running the model."
_PLAIN_FROM_BITS = 7  # From this many bits per weight, plain rounding loses almost nothing.
_GPTQ_UNDER_BITS = 3.9
_LIBRARIES = ("torch", "transformers", "psutil")
# A resumed run reads the finished layers again, so it can only end if one run has the time to read them all.
_READINGS_IN_TIME_LIMIT = 2


def with_defaults(
    planned: PlannedConversion, resources: Resources, earlier: Mapping[str, Any] | None = None
) -> PlannedConversion:
    """Return the plan with a real method, and with the size of its default evaluation if it can have one.

    `earlier` is the `Receipt.choice` of the shards that a stopped run has finished. That choice is kept.
    """
    return with_default_evaluation(_with_method(planned, resources, earlier), resources)


def with_default_evaluation(planned: PlannedConversion, resources: Resources) -> PlannedConversion:
    """Choose the windows of an evaluation that the user has not asked for, or leave it out if it cannot be made."""
    request = planned.evaluation
    if not (request and request.is_default):
        return planned
    if not has_text_model(planned.inventory) or planned.report.source.is_embedding_model:  # Neither predicts text.
        return replace(planned, evaluation=None)
    if obstacle := _obstacle_to_running(planned, resources):
        return without_evaluation(planned, obstacle)
    if not (size := text_for_measuring(Workload(planned.inventory), _seconds_allowed(planned, resources))):
        return without_evaluation(planned, "that would take longer than the source's download. --eval measures anyway")
    evaluated = replace(planned, evaluation=replace(request, samples=size.samples, seq_len=size.seq_len))
    if obstacle := _lack_of_memory(evaluated.evaluation_needs.memory, resources):
        return without_evaluation(planned, obstacle)
    return evaluated


def fall_back_to_rtn(planned: PlannedConversion, reason: str) -> PlannedConversion:
    """Return the plan with `rtn` in place of its default calibration. Refuse if that would lose finished shards.

    Also refuse if the plan's types need importances or activation scales.
    """
    if planned.needs_input_peaks:
        raise InputError(
            f"{NEEDS_INPUT_SCALES} Use --preset nvfp4, which needs none. The model cannot run here, {_because(reason)}"
        )
    if types := planned.types_needing_importances:
        raise InputError(
            f"Rounding to {' and '.join(types)} needs importances. Give --imatrix with a file or repo that has them, "
            f"or {planned.choices.advice_without_codebooks}. They cannot be collected here, {_because(reason)}"
        )
    if planned.keeps_method:
        raise InputError(
            f"An earlier run has finished shards with --method {planned.method.name}, and they are kept. "
            f"To start again without calibration, give --method {RTN}. This run cannot go on, {_because(reason)}"
        )
    note = f"Using plain rounding (rtn), which loses about twice as much as calibrating, {_because(reason)}"
    return _falling_back(planned, _method(RTN), note)


def fall_back_to_imatrix(planned: PlannedConversion, reason: str, resources: Resources) -> PlannedConversion:
    """Replace a default `gptq` by `imatrix`, which needs less memory and disk. Return any other plan as it is."""
    if not (planned.auto and planned.calibrates_by_default and planned.method.name == GPTQ) or planned.keeps_method:
        return planned
    *_, method = _affordable_methods(planned, planned.auto, _seconds_allowed(planned, resources))
    return _falling_back(planned, method, f"Using {IMATRIX}, which loses more than {GPTQ}, {_because(reason)}")


def without_evaluation(planned: PlannedConversion, reason: str) -> PlannedConversion:
    """Return the plan without its default evaluation, and with a warning that gives the reason."""
    note = f"The loss is not measured, so a ruined copy would be published too, {_because(reason)}"
    return replace(planned, evaluation=None).with_machine_note(note)


def alternatives_with_less_disk(
    plans: Sequence[PlannedConversion], reason: str, resources: Resources
) -> Iterator[list[PlannedConversion]]:
    """Yield alternatives that give up the default `gptq`, then the default evaluation, and last all calibration."""

    def unevaluated(calibrated: Sequence[PlannedConversion]) -> list[PlannedConversion]:
        return [
            without_evaluation(planned, reason) if planned.evaluation and planned.evaluation.is_default else planned
            for planned in calibrated
        ]

    yield (cheaper := [fall_back_to_imatrix(planned, reason, resources) for planned in plans])
    yield unevaluated(plans)
    yield unevaluated(cheaper)
    plain = [
        fall_back_to_rtn(planned, reason) if planned.may_fall_back_to_rtn else cheapest
        for planned, cheapest in zip(plans, cheaper, strict=True)
    ]
    yield plain
    yield unevaluated(plain)


def default_device(resources: Resources) -> str | None:
    """Return the device for work that the user has not asked for. Only the CPU and CUDA are trusted with that."""
    return resources.device or (None if _has_cuda() else "cpu")


def check_runnable(inventory: Inventory) -> list[str]:
    """Refuse a model that cannot be calibrated. Return a warning if transformers is not installed to decide that.

    Importing torch takes seconds, so the model is built only if its layout gives reason to doubt.
    """
    has_layers = any(".layers." in weight.id for weight in inventory.weights)
    if "transformers" in inventory.architecture.runtimes and has_layers and not inventory.is_converted:
        return []
    try:
        import torch

        from hubquant.calibration.runner import Runner
    except ImportError:
        return ["Calibration runs the model in transformers, which is not installed, and may not know this model."]
    Runner(inventory, torch.device("cpu"), torch.float32)
    return []


def is_model_error(error: Exception) -> bool:
    """Return whether running the model caused the error. A lost network, say, would stop plain rounding too."""
    if isinstance(error, NotFiniteSourceError | HubRefusedError | OSError):
        return False
    return isinstance(error, InputError) or not isinstance(error, HubquantError)


def cause_of(error: Exception) -> str:
    """Return the first sentence of an error's message, to follow "because". The rest is advice for another case."""
    sentence = (str(error).strip() or repr(error)).splitlines()[0].partition(". ")[0]
    return sentence[0].lower() + sentence[1:] if sentence.partition(" ")[0] in ("The", "A", "An", "This") else sentence


def _because(reason: str) -> str:
    """End a sentence with its reason. A reason that ends in a command gets no full stop, so that it can be copied."""
    return f"because {reason.rstrip('.')}{'' if 'Run: ' in reason else '.'}"


def _with_method(
    planned: PlannedConversion, resources: Resources, earlier: Mapping[str, Any] | None
) -> PlannedConversion:
    """Replace `auto` by the best method that is worth its time and fits this machine."""
    auto = planned.method
    if not isinstance(auto, Auto):
        return planned
    if auto.must_calibrate:
        name = GPTQ if _suits_gptq(planned) else IMATRIX
        return replace(planned, method=_sized(name, auto, TextSize(SAMPLES, SEQ_LEN)))
    if not _calibration_pays(planned):
        return replace(planned, method=_method(RTN))
    if earlier and earlier["method"] == RTN:
        return replace(planned, method=_method(RTN)).with_machine_note(
            "Using plain rounding (rtn), as the stopped run did."
        )

    if earlier:
        method = _sized(earlier["method"], auto, TextSize(earlier["samples"], earlier["seq_len"]))
        planned, methods = replace(planned, method=method, keeps_method=True), iter([method])
    else:
        methods = _affordable_methods(planned, auto, _seconds_allowed(planned, resources))
    if obstacle := _obstacle_to_running(planned, resources):
        return fall_back_to_rtn(planned, obstacle)
    obstacle = f"calibrating on a CPU would take longer than the source's download. --method {IMATRIX} does it anyway"
    for method in methods:
        calibrated = replace(planned, method=method)
        if not (obstacle := _lack_of_memory(calibrated.report.memory_bytes, resources)):
            return calibrated
    return fall_back_to_rtn(planned, obstacle)


def _falling_back(planned: PlannedConversion, method: Method, note: str) -> PlannedConversion:
    """Return the plan with a cheaper method, and without the record of the text that was chosen for the first."""
    measurements = structs.replace(planned.measurements, calibration=None)
    return replace(planned, method=method, measurements=measurements).with_machine_note(note)


def _calibration_pays(planned: PlannedConversion) -> bool:
    """Whether the output needs a calibration, or has few enough bits and some matrix that a calibration improves."""
    contents = (placed for placed in planned.plan.contents if placed.weight.part is Part.TEXT)
    has_search = any(
        isinstance(placed.codec, SearchingCodec) and not placed.repacked and placed.weight.layer is not None
        for placed in contents
    )
    return (
        (has_search and planned.report.bpw < _PLAIN_FROM_BITS)
        or planned.needs_calibration
        or planned.has_smoothed_types
    )


def _suits_gptq(planned: PlannedConversion) -> bool:
    return planned.report.bpw < _GPTQ_UNDER_BITS


def _affordable_methods(planned: PlannedConversion, auto: Auto, seconds: float) -> Iterator[Method]:
    """Yield the methods that fit the time, best first.

    A number of samples that the user gave is always run, and so is the text for an output that needs calibration.
    """
    model, is_unlimited = Workload(planned.inventory), "samples" in auto.given or planned.needs_calibration
    if _suits_gptq(planned) and (size := text_for_gptq(model, seconds)):
        yield _sized(GPTQ, auto, size)
    if size := text_for_importances(model, float("inf") if is_unlimited else seconds):
        yield _sized(IMATRIX, auto, size)


def _sized(name: str, auto: Auto, size: TextSize) -> Method:
    """Return the method with the settings that the user gave, and otherwise with this size of text."""
    chosen = {key: value for key, value in size._asdict().items() if key not in auto.given}
    return replace(_method(name), settings=replace(auto.settings, **chosen))


def _method(name: str) -> Method:
    return load_plugins().methods[name]


def _obstacle_to_running(planned: PlannedConversion, resources: Resources) -> str | None:
    """Return why the model cannot be run, as far as that is known without importing torch."""
    if resources.ray:
        return "the model runs layer by layer, which --ray cannot spread"
    if not planned.has_tokenizer:
        return "the source has no tokenizer"
    if not has_text_model(planned.inventory):
        return "the model has no embedding, or no layers"
    if missing := [name for name in _LIBRARIES if not find_spec(name)]:
        return f"{missing[0]} is not installed. Run: {install_command('calibrate')}"
    needed = _READINGS_IN_TIME_LIMIT * download_seconds(planned.report.source_bytes)
    if resources.max_time and planned.report.download_bytes and needed > max(resources.max_time, 60):
        return "the source is too large to run within `max_time`"
    try:
        check_runnable(planned.inventory)
    except (InputError, OSError) as error:  # torch raises OSError if one of its libraries is missing.
        return cause_of(error)
    return None


def _lack_of_memory(needed: int, resources: Resources) -> str | None:
    """Return a reason if the host lacks the memory. A GPU run is not checked, and falls back if it runs out."""
    if _has_gpu(resources):
        return None
    if resources.max_memory is not None and needed > parse_size(resources.max_memory, "--max-memory"):
        return f"running the model needs {format_size(needed)}, which is over --max-memory"
    if needed > (free := free_host_memory()):
        return f"running the model needs {format_size(needed)} of memory, and {format_size(free)} is free"
    return None


def _seconds_allowed(planned: PlannedConversion, resources: Resources) -> float:
    return seconds_allowed(planned.report.source_bytes, _has_gpu(resources))


def _has_gpu(resources: Resources) -> bool:
    return default_device(resources) != "cpu"


@cache
def _has_cuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # Without the driver there is no need to import torch, which takes seconds.
        import torch
    except (OSError, ImportError):
        return False
    return torch.cuda.is_available()
