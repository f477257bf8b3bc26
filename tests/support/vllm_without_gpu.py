"""Makes vLLM believe that it has H100s whose memory is the host's. This module runs only in vLLM's environment.

Nothing that decides how a checkpoint is read is replaced: the config parsers, the model classes, the choice of each
module's scheme and kernel, and the weight loaders are vLLM's. Only hardware queries and compiled code are stand-ins.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._dynamo  # These two inspect torch.cuda as they are imported, so they must see the real one.
import torch._inductor.pattern_matcher
import transformers

_CAPABILITY = (9, 0)
_PROCESSORS = 132
# Libraries that need a GPU or are not installed, by the start of their modules' names.
_MISSING = ["vllm._C", "vllm._moe_C", "vllm.vllm_flash_attn._vllm", "torchvision", "cv2", "xgrammar", "numba"]
_MISSING_LATER = ["humming.ops", "humming._native", "cutlass", "quack", "cuda.", "tilelang"]
# What vLLM's compiled library answers on an H100.
_SUPPORT = {
    "cutlass_scaled_mm_supports_fp8": True,
    "cutlass_scaled_mm_supports_block_fp8": True,
    "cutlass_group_gemm_supported": True,
    "cutlass_scaled_mm_supports_fp4": False,
    "mxfp4_experts_quant_supported": False,
}


class _StandIn(ModuleType):
    """A package that has every attribute."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, self.make(name))
        return getattr(self, name)

    def make(self, name):
        return MagicMock(name=name)


class _Kernels(_StandIn):
    """Compiled operators. They answer questions about the GPU, and refuse to compute."""

    def make(self, name):
        return MagicMock(side_effect=(lambda *_: _SUPPORT[name]) if name in _SUPPORT else NotImplementedError(name))


class _MissingImporter:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(tuple(_MISSING)) else None

    def create_module(self, spec):
        return _StandIn(spec.name)

    def exec_module(self, module):
        pass


class _Queue:
    """A CUDA stream or event. It is a class because vLLM uses both in annotations."""

    def __init__(self, *arguments, **keywords):
        pass

    def __getattr__(self, name):
        return MagicMock()


def pretend():
    """Install the stand-ins. Call this before anything imports vLLM."""
    transformers.utils.is_torchvision_available()  # It caches the true answer.
    sys.meta_path.insert(0, _MissingImporter())
    _pretend_in_torch()
    _pretend_platform()
    _pretend_libraries()


def become_last_rank(ranks):
    """Act as the last of the tensor-parallel ranks, whose share of each matrix has the largest offset."""
    from vllm.distributed import parallel_state

    for names, size in (("_WORLD _TP _ETP _EP", ranks), ("_PP _PP_SINGLE_STAGE _DP _DCP _PCP", 1)):
        group = MagicMock(world_size=size, rank=size - 1, rank_in_group=size - 1, device="cpu")
        group.configure_mock(is_first_rank=True, is_last_rank=True, device_communicator=None)
        vars(parallel_state).update(dict.fromkeys(names.split(), group))


def _always(value):
    return lambda *_, **__: value


def _pretend_in_torch():
    torch.ops._C, torch.ops._moe_C = _Kernels("_C"), _Kernels("_moe_C")
    register_fake = torch.library.register_fake

    def register_unless_missing(operator, *arguments, **keywords):
        if str(operator).partition("::")[0] in ("_C", "_moe_C"):
            return lambda function: function
        return register_fake(operator, *arguments, **keywords)

    torch.library.register_fake = register_unless_missing
    torch.Event = torch.cuda.Event = torch.cuda.Stream = torch.cuda.current_stream = _Queue
    torch.cuda.current_device = torch.accelerator.current_device_index = _always("cpu")
    torch.cuda.get_device_capability = _always(_CAPABILITY)
    gpu = SimpleNamespace(name="H100", multi_processor_count=_PROCESSORS, total_memory=80 * 2**30)
    gpu.major, gpu.minor = _CAPABILITY
    torch.cuda.get_device_properties = _always(gpu)


def _pretend_platform():
    from vllm.triton_utils import triton

    # Without a driver, vLLM has a placeholder for Triton, but some modules read their tuning configs at import.
    triton.Config = lambda kwargs=None, num_warps=4, num_stages=2, **_: SimpleNamespace(**locals())

    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    def backends():
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        return AttentionBackendEnum

    def attention(selected_backend, attn_selector_config, *_, **__):
        if not attn_selector_config.use_mla:
            return backends().TRITON_ATTN.get_path()
        return (backends().FLASHMLA_SPARSE if attn_selector_config.use_sparse else backends().TRITON_MLA).get_path()

    answers = {
        "device_count": _always(8),
        "get_device_capability": _always(DeviceCapability(*_CAPABILITY)),
        "get_device_name": _always("NVIDIA H100"),
        "import_kernels": _always(None),
        "is_arch_support_pdl": _always(False),
        "is_confidential_compute": _always(False),
        "is_pin_memory_available": _always(False),
        "get_attn_backend_cls": attention,
        "get_mla_prefill_backend_cls": _always(MagicMock()),
        "get_vit_attn_backend": lambda *_, **__: backends().TORCH_SDPA,
    }
    members = {name: staticmethod(answer) for name, answer in answers.items()}
    members |= {"device_type": "cpu", "dispatch_key": "CPU"}
    platforms._current_platform = type("HostPlatform", (NonNvmlCudaPlatform,), members)()


def _pretend_libraries():
    _MISSING.extend(_MISSING_LATER)
    sys.modules["cuda"] = _StandIn("cuda")

    from humming.device import DeviceInfo

    major, minor = _CAPABILITY
    gpu = MagicMock(sm_version=10 * major + minor, sm_major=major, sm_minor=minor, sm_count=_PROCESSORS)
    DeviceInfo._get_value = _always(gpu)

    from vllm.config import model
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.models import registry
    from vllm.transformers_utils import processor
    from vllm.v1.worker import workspace

    registry._run_in_subprocess = lambda function: function()  # Another process would lack these stand-ins.
    registry._try_inspect_model_cls = lambda name, entry: entry.inspect_model_cls()  # vLLM would hide the error.
    sparse_attn_indexer.has_deep_gemm = _always(True)
    workspace._manager = MagicMock()
    # Image processors need torchvision, and have no part in reading weights.
    processor.cached_get_image_processor = _always(MagicMock())
    processor.processor_has_attr = model.processor_has_attr = _always(False)
