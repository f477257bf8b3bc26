"""Our importance matrices in llama-quantize, and llama-imatrix's in hubquant."""

from pathlib import Path

import numpy as np
import pytest

import hubquant
from support.calibrating import prose
from support.gguf_judges import first_file, run, tensors_in, types_in
from support.imatrices import entries_in
from support.tiny import write_tiny
from support.tiny_hybrids import CONFIGS, write_hybrid

pytestmark = pytest.mark.slow

SOURCE = Path("source")
# The codebook types need rows that 256 divides.
WIDE = {"hidden_size": 256, "num_hidden_layers": 2}
DELTA_NET = {**WIDE, "full_attention_interval": 2, "linear_key_head_dim": 64}
FAMILIES = {
    "llama": {**WIDE, "intermediate_size": 256},
    "granitemoe": {**WIDE, "intermediate_size": 64},
    "phi3": {**WIDE, "intermediate_size": 64, "num_attention_heads": 8},  # Fused tensors.
    "qwen3_next": {**DELTA_NET, "moe_intermediate_size": 64},  # One weight becomes two tensors.
    "qwen3_5_text": {**DELTA_NET, "intermediate_size": 64},  # The columns of ssm_out are reordered.
    "kimi_k2": {"hidden_size": 256, "kv_lora_rank": 256},  # attn_k_b is transposed.
}


@pytest.fixture(params=FAMILIES)
def floats_and_matrix(request):
    (write_hybrid if request.param in CONFIGS else write_tiny)(SOURCE, request.param, **FAMILIES[request.param])
    Path("text.txt").write_text(prose(0))
    text = {"calibration": "text.txt", "samples": 8, "seq_len": 128}
    made = hubquant.convert(SOURCE, format="gguf", preset="Q4_0", method="imatrix", **text)
    return first_file(hubquant.convert(SOURCE, format="gguf", preset="bf16")), made.output / "imatrix.gguf"


def test_llama_quantize_takes_our_matrix_for_a_type_that_demands_one(floats_and_matrix):
    floats, ours = floats_and_matrix
    run("llama-quantize", "--imatrix", ours, floats, "out.gguf", "IQ2_XS", 1)
    assert list(types_in("out.gguf").values()).count("IQ2_XS") >= 4


def test_llama_imatrix_finds_the_same_importances_and_both_its_layouts_give_the_same_bytes(floats_and_matrix):
    floats, ours = floats_and_matrix
    flags = "-m", floats, "-f", "text.txt", "-c", 128, "--chunks", 8, "--no-ppl", "-t", 1
    run("llama-imatrix", *flags, "-o", "theirs.gguf")
    ours, theirs = entries_in(ours), entries_in("theirs.gguf")
    # Our experts weight their tokens by the router, and a matrix with a count of 0 has no data.
    compared = [name for name in ours.keys() & theirs.keys() if "_exps" not in name and ours[name][1].all()]
    assert len(compared) >= 8
    correlations = {n: np.corrcoef(np.log(ours[n][0].ravel()), np.log(theirs[n][0].ravel()))[0, 1] for n in compared}
    assert {name: value for name, value in correlations.items() if not value > 0.8} == {}

    run("llama-imatrix", *flags, "--output-format", "dat", "-o", "theirs.dat")
    made = [
        tensors_in(first_file(hubquant.convert(SOURCE, format="gguf", preset="Q4_0", imatrix=file, output=file[-3:])))
        for file in ("theirs.gguf", "theirs.dat")
    ]
    assert all(np.mean(made[0][name].data == made[1][name].data) > 0.99 for name in made[0] if "_exps" not in name)
