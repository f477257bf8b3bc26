"""The default sizes of calibration and evaluation texts, and `Batching`, which says how much is run at once."""

from dataclasses import dataclass, replace

CPU_TOKENS = 2048  # Larger batches are no faster on a CPU.
LOGIT_TOKENS = 128  # How many tokens go through the head at once.
MEASURED_SAMPLES, MEASURED_SEQ_LEN = 8, 256  # More tokens hardly change what --measure chooses.
SAMPLES, SEQ_LEN = 128, 512  # The default size of the calibration text.
EVALUATED_WINDOWS = 32  # The default size of an evaluation that the user asks for.


def gradient_tokens(hidden_size: int) -> int:
    """Return how many tokens are used to estimate the output Hessians of a model of this hidden size."""
    return max(8192, 8 * hidden_size)


@dataclass(frozen=True)
class Batching:
    """How much is run, and kept in memory, at once. The defaults take the least memory.

    - `samples`: how many samples go through a layer at once.
    - `experts`: how many experts are rounded at once.
    - `holds_states`: whether hidden states stay on the device. Otherwise they are kept in files.
    - `holds_layers`: whether a whole layer is read while the previous one runs. Otherwise its experts are read batch by
      batch.
    - `uploads_layers`: whether that whole layer is read straight into the device's own memory.
    - `holds_heads`: whether an evaluation keeps both models' heads in memory, even if they are large. Otherwise it
      reads large heads again for every few tokens.
    """

    samples: int = 1
    experts: int = 1
    holds_states: bool = False
    holds_layers: bool = False
    uploads_layers: bool = False
    holds_heads: bool = False

    def with_twice_the_samples(self, limit: int) -> "Batching":
        return replace(self, samples=min(2 * self.samples, limit))

    def with_twice_the_experts(self, limit: int) -> "Batching":
        return replace(self, experts=min(2 * self.experts, limit))

    def halved(self) -> "Batching":
        """Return the batching to try after running out of memory. The smallest batching is returned unchanged."""
        if self.uploads_layers:
            return replace(self, uploads_layers=False)
        # Moving the hidden states to files costs less time than making the batches still smaller.
        if self.holds_states and max(self.samples, self.experts) <= 4:
            return replace(self, holds_states=False)
        if max(self.samples, self.experts) == 1:
            return replace(self, holds_layers=False) if self.holds_layers else replace(self, holds_heads=False)
        return replace(self, samples=-(-self.samples // 2), experts=-(-self.experts // 2))
