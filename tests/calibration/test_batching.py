"""What a calibration gives up, step by step, when memory runs out."""

from hypothesis import given
from hypothesis import strategies as st

from hubquant.calibration.batching import Batching


@given(st.builds(Batching, st.integers(1, 512), st.integers(1, 512), st.booleans(), st.booleans(), st.booleans()))
def test_halving_ends_only_at_the_batching_that_takes_the_least_memory(batching):
    while (smaller := batching.halved()) != batching:
        batching = smaller
    assert batching == Batching(samples=1, experts=1, holds_states=False, holds_layers=False)
