"""Loading a source's tokenizer."""

import pytest
import transformers

from hubquant import InputError
from hubquant.calibration.tokens import load_tokenizer


def test_a_tokenizer_that_fails_without_a_message_is_still_explained(monkeypatch):
    def fail(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", fail)
    with pytest.raises(InputError, match=r"tokenizer did not load \(NotImplementedError\)"):
        load_tokenizer({}, "llama")
