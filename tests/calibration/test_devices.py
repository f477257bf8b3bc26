"""What is asked of a device."""

from contextlib import contextmanager

import torch

from hubquant.calibration.devices import fastest_dtype


def test_the_chosen_gpu_is_asked_about_bf16_and_not_the_current_one(monkeypatch):
    current = [0]

    @contextmanager
    def select(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: current[-1] == 0)
    assert [fastest_dtype(torch.device("cuda", index)) for index in (0, 1)] == [torch.bfloat16, torch.float32]
