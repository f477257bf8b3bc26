"""Names the real cause when a source's tensors do not fit its architecture."""

import re
from collections.abc import Collection, Mapping, Set
from difflib import get_close_matches
from typing import Any

from hubquant.errors import InputError, UnsupportedError, already_quantized
from hubquant.model.tensors import SourceTensor
from hubquant.text import quoted_glob

_OTHER_TASK = re.compile(r"For(SequenceClassification|TokenClassification|QuestionAnswering)|RewardModel")
_OTHER_HEADS = ("score.weight", "classifier.weight", "qa_outputs.weight")
_READABLE_METHODS = (None, "fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt", "quark")
_QUANTIZATION_STATE = re.compile(r"scale|zero|absmax|quant|code|pack|qweight|qdata|_data|SCB")
_MOST_COMPARED = 2000


def real_cause(
    config: Mapping[str, Any], tensors: Mapping[str, SourceTensor], unknown: Set[str], modules: Set[str]
) -> InputError | None:
    """`unknown` are the tensors that have no place, and `modules` the stored names of the linear modules."""
    task = _OTHER_TASK.search(str(config.get("architectures")))
    if head := next((name for name in _OTHER_HEADS if name in unknown), task and task[0]):
        return UnsupportedError(
            f"The source is a classifier or a reward model ({head}), and not a model that generates text. Convert the "
            "language model that it was trained from."
        )
    if adapter := next((name for name in sorted(unknown) if re.search(r"\.lora_(embedding_)?[AB]\b", name)), None):
        return UnsupportedError(
            f"The source holds a LoRA adapter that was never merged ({adapter}). Merge it with peft's "
            "merge_and_unload(), save the model, and convert that. Or save the adapter alone, and give it as --adapter."
        )
    for name in sorted(unknown & tensors.keys()):
        module = next((name[: dot.start()] for dot in re.finditer(r"\.", name) if name[: dot.start()] in modules), None)
        if name.endswith(("weight_scale", "weight_scale_inv")) and f"{module}.weight" in tensors:
            continue  # The planner names the storage that it does not know.
        if module and (tensors[name].dtype[0] in "IU" or _QUANTIZATION_STATE.search(name.removeprefix(module))):
            return already_quantized(config, name)
    settings = config.get("quantization_config")
    if isinstance(settings, dict) and settings.get("quant_method") not in _READABLE_METHODS:
        return already_quantized(config, "its quantization_config")
    return None


def nearest_name(wanted: str, names: Collection[str]) -> str | None:
    """The most similar name, from the same layer and expert if possible. Comparing all would take a minute."""
    numbers = re.findall(r"\.\d+\.", wanted)
    candidates = sorted([name for name in names if re.findall(r"\.\d+\.", name) == numbers] or names)
    return next(iter(get_close_matches(wanted, candidates[:_MOST_COMPARED], 1, cutoff=0)), None)


def untied(copy: str, original: str) -> InputError:
    return InputError(
        f"config.json ties {copy} to {original}, but they differ. Set tie_word_embeddings to false there, "
        f"or --drop {quoted_glob(copy)} to use the embedding."
    )
