"""Qwen3-VL, Qwen3-Next, Qwen3.5 and Qwen4. The text-only Qwen2 and Qwen3 are in `hubquant_llama`."""

from hubquant.plugin import Architecture, Binding, hookimpl
from hubquant_llama import compressed_tensors, in_gguf
from hubquant_qwen.qwen3_5 import Qwen35
from hubquant_qwen.qwen3_next import Qwen3Next
from hubquant_qwen.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from hubquant_qwen.qwen4 import Qwen4, Qwen4Exp, Qwen4Moe
from hubquant_qwen.qwen4_gguf import Qwen4MoeGguf
from hubquant_qwen.qwen_gguf import Qwen3NextGguf, Qwen3VlGguf, Qwen35Gguf

__all__ = ["Qwen3Next", "Qwen35"]


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [Qwen3Next(), Qwen35(), Qwen3Vl(), Qwen3VlMoe(), Qwen4(), Qwen4Moe(), Qwen4Exp()]


@hookimpl
def hubquant_bindings(architecture: Architecture) -> list[Binding]:
    # Qwen3-VL MoE has no compressed-tensors binding, because transformers does not find its experts in that format.
    return [
        *compressed_tensors(architecture, Qwen35, Qwen3Vl),
        *compressed_tensors(architecture, Qwen3Next, runtimes={"transformers": (), "vLLM": Qwen3Next.runtimes["vLLM"]}),
        *compressed_tensors(architecture, Qwen4, Qwen4Moe, Qwen4Exp, runtimes={"transformers": ()}),
        *in_gguf(architecture, {Qwen4Moe: Qwen4MoeGguf, Qwen4Exp: Qwen4MoeGguf}),
        *in_gguf(architecture, {Qwen3Next: Qwen3NextGguf, Qwen35: Qwen35Gguf}),
        *in_gguf(architecture, {Qwen3Vl: Qwen3VlGguf, Qwen3VlMoe: Qwen3VlGguf}),
    ]
