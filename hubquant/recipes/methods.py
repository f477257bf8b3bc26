"""A method and its settings, as GPTQModel and AutoRound write them."""

from collections.abc import Mapping
from typing import Any

from hubquant.errors import InputError
from hubquant.values.method import METHODS, Method

_GPTQ_KEYS = {"damp_percent": "damping", "damp_auto_increment": "damping_step", "act_group_aware": "group_aware"}
_AUTO_ROUND_KEYS = {
    "nsamples": "samples",
    "seqlen": "seq_len",
    "iters": "iters",
    "batch_size": "batch_size",
    "gradient_accumulate_steps": "accumulation",
}


def read_gptq_method(content: Mapping[str, Any], meta: Mapping[str, Any]) -> Method:
    settings = {**content, **meta}  # Older versions keep the settings at the top.
    values = _read(settings, _GPTQ_KEYS | _AUTO_ROUND_KEYS)
    if isinstance(fallback := settings.get("fallback"), dict) and str(fallback.get("threshold")).endswith("%"):
        values |= _read({"threshold": fallback["threshold"]}, {"threshold": "fewest_tokens"})
    return Method(_named(meta, "gptq"), **values)


def read_auto_round_method(content: Mapping[str, Any], meta: Mapping[str, Any]) -> Method:
    if content.get("iters") in (0, "0"):
        return Method(_named(meta, "rtn"), **_read(meta, _GPTQ_KEYS))
    return Method("autoround", **{"seq_len": 2048, **_read(content, _AUTO_ROUND_KEYS)})  # AutoRound's own default.


def read_our_method(settings: Mapping[str, Any]) -> Method:
    keys = (*_GPTQ_KEYS.values(), *_AUTO_ROUND_KEYS.values(), "fewest_tokens")
    text = str(settings["calibration"]) if settings.get("calibration") else None
    return Method(_named(settings, "rtn"), calibration=text, **_read(settings, {key: key for key in keys}))


def with_method(settings: Mapping[str, Any], method: Method) -> dict[str, Any]:
    """GPTQ or AutoRound settings that say what chose the codes. `quant_method` names only the layout."""
    meta = {**settings["meta"], "method": method.name}
    if method.name == "gptq":
        meta |= {key: getattr(method, name) for key, name in _GPTQ_KEYS.items()}
        meta |= {
            "true_sequential": True,
            "fallback": {"strategy": "rtn", "threshold": f"{method.fewest_tokens * 100:g}%"},
        }
    tuned = {key: getattr(method, name) for key, name in _AUTO_ROUND_KEYS.items()} if method.name == "autoround" else {}
    return {**settings, **tuned, "meta": meta} if "iters" in settings else {**settings, "meta": meta | tuned}


def _named(settings: Mapping[str, Any], default: str) -> str:
    return settings["method"] if settings.get("method") in METHODS else default


def _read(settings: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, name in keys.items():
        if settings.get(key) is None:
            continue
        text, kind = str(settings[key]).strip().lower(), type(getattr(Method, name))
        try:
            number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            number = {"true": 1.0, "false": 0.0}.get(text, -1.0)
        if kind is int and not (number.is_integer() and 1 <= number <= 1e9):
            raise InputError(f'"{key}" is {settings[key]!r}. Use a whole number of 1 or more.')
        if kind is not int and not (0 <= number < 1 or (kind is bool and number == 1)):
            raise InputError(
                f'"{key}" is {settings[key]!r}. Use {"true or false" if kind is bool else "a share below 1"}.'
            )
        values[name] = kind(number)
    return values
