"""Patches of hubquant's internals that several test files need. Each takes pytest's `monkeypatch`."""

from types import SimpleNamespace


def set_block_size(monkeypatch, weights):
    """Quantize this many weights at a time, so that a tiny tensor is cut into several blocks."""
    monkeypatch.setattr("hubquant.pipeline.writing.row_blocks.BLOCK_WEIGHTS", weights)
    monkeypatch.setattr("hubquant.pipeline.writing.row_blocks._LARGE_BLOCK", 2)


def set_read_ahead(monkeypatch, nbytes):
    """Stream this many bytes at a time, so that a tiny source takes several batches of requests."""
    monkeypatch.setattr("hubquant.checkpoints.read_ahead.BATCH_BYTES", nbytes)


def set_retry_waits(monkeypatch, *seconds):
    """Retry a failed request to the Hub once after each of these waits."""
    monkeypatch.setattr("hubquant.checkpoints.hub_calls.RETRY_WAITS", seconds)


def replace_retry_sleep(monkeypatch, sleep):
    """Call `sleep` between retries. `time.sleep` itself stays, because other libraries' threads call it without end."""
    monkeypatch.setattr("hubquant.checkpoints.hub_calls.time", SimpleNamespace(sleep=sleep))


def set_calibration_dtype(monkeypatch, dtype):
    """Run the model in this dtype, whichever is fastest on this processor."""
    monkeypatch.setattr("hubquant.calibration.session.fastest_dtype", lambda _: dtype)
