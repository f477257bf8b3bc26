"""Peak memory of calibration as depth, or the number of samples, grows tenfold. The weights are random.

python benchmarks/calibration_memory.py [imatrix|gptq|autoround]
"""

import sys
import tempfile
from pathlib import Path

from measure import HUBQUANT, run
from synthetic import write_llama

if __name__ == "__main__":
    for layers, samples in ((15, 4), (150, 4), (15, 40)):
        with tempfile.TemporaryDirectory() as scratch:
            size = write_llama(source := Path(scratch) / "source", layers, hidden=1024) / 1e9
            flags = ["--method", sys.argv[1] if sys.argv[1:] else "gptq", "--samples", samples, "--max-memory", "2GB"]
            result = run([HUBQUANT, "convert", source, "-o", Path(scratch) / "output", *flags])
            print(f"{layers} layers ({size:.1f} GB), {samples} samples: {result}", flush=True)
