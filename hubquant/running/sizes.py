"""How much is run at once."""

BATCH_TOKENS = 2048  # Tokens that go through a layer at once,
LOGIT_TOKENS = 128  # and through the head.
HESSIAN_BYTES = 1 << 30  # A layer's experts are taken in as many turns as keep their Hessians within this.
MEASURED_TOKENS = 8192  # Measuring keeps every layer's input on disk, and more tokens hardly change its choice.
SAMPLES, SEQ_LEN = 128, 512  # Of calibration, by default.
EVALUATED_WINDOWS = 16
