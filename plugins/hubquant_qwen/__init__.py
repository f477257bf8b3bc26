"""Qwen3-VL, and Qwen's hybrid models, in which gated delta nets replace most attention layers."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_llama import compressed_tensors, in_gguf
from hubquant_qwen.gguf import Qwen3NextGguf, Qwen3VlGguf, Qwen35Gguf
from hubquant_qwen.qwen3_5 import Qwen35
from hubquant_qwen.qwen3_next import Qwen3Next
from hubquant_qwen.qwen3_vl import Qwen3Vl, Qwen3VlMoe

__all__ = ["Qwen3Next", "Qwen35"]


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Qwen3Next(), Qwen35(), Qwen3Vl(), Qwen3VlMoe()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    # transformers does not find Qwen3-VL MoE's experts in this format.
    return [
        *compressed_tensors(architecture, Qwen35, Qwen3Vl),
        *compressed_tensors(architecture, Qwen3Next, runtimes={"transformers": (), "vLLM": Qwen3Next.runtimes["vLLM"]}),
        *in_gguf(
            architecture, {Qwen3Next: Qwen3NextGguf, Qwen35: Qwen35Gguf, Qwen3Vl: Qwen3VlGguf, Qwen3VlMoe: Qwen3VlGguf}
        ),
    ]
