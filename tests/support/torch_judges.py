"""Judges GPTQ and AutoRound output with the real loaders, against weights unpacked without the product's code.

The loaders patch transformers as they go. So they live in a child process, which runs this file, and the reference
is computed in the parent.
"""

import gc
import json
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

TOKENS = [[(37 * position + 11) % 256 for position in range(24)]]
_SPELLINGS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


class Loaders:
    """A child process that loads one folder after another, because importing a loader takes many seconds."""

    def __init__(self, log):
        settings = {"GPTQMODEL_CPU_WORKERS": "2"}
        self.log = Path(log)
        with self.log.open("w") as file:
            self.child = subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                cwd=self.log.parent,
                env=os.environ | settings | {"HF_HUB_OFFLINE": "1"},
            )

    def run(self, runtime, folder, prompt=None, dtype="float16"):
        """The `missing` and `unexpected` keys, and the `logits` for TOKENS or the `text` that follows the prompt."""
        print(json.dumps([runtime, str(Path(folder).resolve()), prompt, dtype]), file=self.child.stdin, flush=True)
        line = self.child.stdout.readline()
        assert line, self.log.read_text()[-3000:]
        answer = json.loads(line)
        assert "error" not in answer, f"{runtime} failed: {answer['error']}"
        return answer

    def close(self):
        self.child.kill()
        self.child.communicate()


def dequantized(folder):
    """Every tensor in float32, with each packed module as `<module>.weight`."""
    stored = _read(folder)
    tensors = {name: tensor.float() for name, tensor in stored.items()}
    for module in (name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")):
        words, zeros, scales = (stored[f"{module}.{kind}"].numpy() for kind in ("qweight", "qzeros", "scales"))
        bits = 32 * zeros.shape[1] // scales.shape[1]
        codes = bit_fields(words.T, bits)
        groups = np.arange(codes.shape[1]) * len(scales) // codes.shape[1]
        assert (np.asarray(stored.get(f"{module}.g_idx", groups)) == groups).all(), module
        values = (codes - (bit_fields(zeros, bits) + 1)[groups].T) * scales.astype(np.float32)[groups].T
        for kind in ("qweight", "qzeros", "scales", "g_idx"):
            tensors.pop(f"{module}.{kind}", None)
        tensors[f"{module}.weight"] = torch.from_numpy(values).float()
    return tensors


def reference_logits(source, output, dequantize=dequantized):
    with torch.no_grad():
        return dequantized_model(source, output, dequantize)(torch.tensor(TOKENS)).logits[0]


def dequantized_model(source, output, dequantize=dequantized):
    """The source's model in plain transformers, once each of its weights is replaced by the output's."""
    model = _auto_class(source).from_pretrained(source, dtype=torch.float32).eval()
    parameters = {_plain(name): tensor for name, tensor in model.state_dict().items()}
    drafter = drafter_prefixes(output)
    for name, value in dequantize(output).items():
        if name.startswith(drafter):
            continue
        place = _place(parameters, _plain(name))
        # Two bits keep a correlation of about 0.85, and a tensor in the wrong place has none.
        assert torch.cosine_similarity(place.flatten(), value.flatten(), dim=0) > 0.7, name
        place.copy_(value)
    return model


def drafter_prefixes(folder):
    """No loader here runs a drafter. transformers passes over an MTP layer silently only at a release's number."""
    config = json.loads((Path(folder) / "config.json").read_text())
    has_layer = config.get("num_nextn_predict_layers") and "num_hidden_layers" in config
    return ("mtp.", f"model.layers.{config['num_hidden_layers']}.") if has_layer else ("mtp.",)


def distance(logits, reference):
    """The relative error that three tokens in four stay within. In half precision, a router's near tie can flip."""
    errors = (torch.tensor(logits) - reference).norm(dim=-1) / reference.norm(dim=-1)
    return errors.quantile(0.75).item()


def _read(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def bit_fields(words, bits):
    """Each row of words as one little-endian stream of bits, cut into numbers."""
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little")
    return stream.reshape(len(words), -1, bits) @ (1 << np.arange(bits))


def _plain(name):
    """Without what checkpoints and live models spell differently."""
    for old, new in {
        ".language_model.": ".",
        ".block_sparse_moe.": ".mlp.",
        ".router.layer.": ".router.",
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
    }.items():
        name = name.replace(old, new)
    return name


def _place(parameters, name):
    if not (expert := _EXPERT.fullmatch(name)):
        return parameters[name]
    block, number, projection = expert[1], int(expert[2]), _SPELLINGS.get(expert[3], expert[3])
    if projection == "down_proj":
        return parameters[f"{block}.down_proj"][number]
    return parameters[f"{block}.gate_up_proj"][number].chunk(2)[projection == "up_proj"]


def _auto_class(folder):
    sees = "vision_config" in json.loads((Path(folder) / "config.json").read_text())
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _load_in_transformers(folder, dtype):
    model, found = _auto_class(folder).from_pretrained(folder, dtype=dtype, device_map="cpu", output_loading_info=True)
    return model, found["missing_keys"], {*found["unexpected_keys"], *(key for key, *_ in found["mismatched_keys"])}


def _load_in_gptqmodel(folder, dtype):
    """It reports no keys, so the model's are held against the files' at the moment that it reads them."""
    import accelerate
    from gptqmodel import GPTQModel

    read, expected = accelerate.load_checkpoint_in_model, set()

    def watched(model, *arguments, **settings):
        expected.update(model.state_dict())
        read(model, *arguments, **settings)

    # Its default kernel for 4 bits computes in bfloat16, whose error sends a random model's tokens to other experts.
    names = _read(folder).keys()
    backend = "gptq_torch" if any(".experts." in name for name in names) else "auto"
    # The image processor needs torchvision, and has no part in reading the weights.
    stand_in = mock.patch.object(transformers.AutoProcessor, "from_pretrained")
    with mock.patch.object(accelerate, "load_checkpoint_in_model", watched), stand_in:
        model = GPTQModel.load(folder, dtype=dtype, device="cpu", backend=backend).model
    if model.config.tie_word_embeddings:
        expected.remove("lm_head.weight")
    return model, expected - names, names - expected


def _answer(runtime, folder, prompt, dtype):
    load = {"transformers": _load_in_transformers, "GPTQModel": _load_in_gptqmodel}[runtime]
    # Text comes as users get it. For logits, bfloat16's own error would leave room for a fault to hide in.
    model, missing, unexpected = load(folder, "auto" if prompt else getattr(torch, dtype))
    drafter = drafter_prefixes(folder)
    unexpected = [name for name in unexpected if not name.startswith(drafter)]
    answer = {"missing": sorted(missing), "unexpected": sorted(unexpected)}
    with torch.no_grad():
        if not prompt:
            return answer | {"logits": model(torch.tensor(TOKENS)).logits[0].float().tolist()}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=4, do_sample=False)
    return answer | {"text": tokenizer.decode(tokens[0])}


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The loaders print banners.
    for line in sys.stdin:
        try:
            answer = _answer(*json.loads(line))
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
        gc.freeze()  # The loaders collect garbage again and again, which otherwise takes most of their time.


if __name__ == "__main__":
    _serve()
