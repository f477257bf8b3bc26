"""DeepSeek V3, V4 and V4.1, and their drafters."""

from hubquant.plugin import Architecture, hookimpl
from hubquant_deepseek.v3 import DeepSeekV3
from hubquant_deepseek.v4 import DeepSeekV4
from hubquant_deepseek.v41 import DeepSeekV41

__all__ = ["DeepSeekV3", "DeepSeekV4", "DeepSeekV41"]


@hookimpl
def hubquant_architectures() -> list[Architecture]:
    return [DeepSeekV3(), DeepSeekV4(), DeepSeekV41()]
