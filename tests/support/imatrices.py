"""Importance matrices as llama.cpp writes them, made without hubquant's own writer."""

import struct
from pathlib import Path

import gguf
import numpy as np

from support.gguf_judges import tensors_in


def entries_in(file):
    """Returns each name's sums and counts."""
    arrays = {name: np.array(tensor.data) for name, tensor in tensors_in(file).items()}
    names = (name.removesuffix(".in_sum2") for name in arrays if name.endswith(".in_sum2"))
    return {name: (np.atleast_2d(arrays[f"{name}.in_sum2"]), arrays[f"{name}.counts"].ravel()) for name in names}


def made_up_entries(model_file, seed=0):
    """Returns an entry for each matrix in the layers of a GGUF model."""
    rng, entries = np.random.default_rng(seed), {}
    for name, tensor in tensors_in(model_file).items():
        if name.startswith("blk.") and name.endswith(".weight") and len(tensor.shape) > 1:
            columns, _, matrices = (*map(int, tensor.shape), 1)[:3]
            entries[name] = rng.lognormal(6, 2, (matrices, columns)).astype(np.float32), np.full(matrices, 512.0)
    return entries


def write_gguf(file, entries, dataset="/home/someone/texts/wiki.txt"):
    writer = gguf.GGUFWriter(file, "")
    writer.kv_data[0].clear()
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", [dataset])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name, (sums, counts) in entries.items():
        writer.add_tensor(f"{name}.in_sum2", np.asarray(sums, np.float32))
        writer.add_tensor(f"{name}.counts", np.asarray(counts, np.float32).reshape(-1, 1))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(file)


def dat_bytes(entries, dataset="C:\\Users\\someone\\wiki.txt"):
    def string(text):
        return struct.pack("<i", len(text.encode())) + text.encode()

    data = struct.pack("<i", len(entries))
    for name, (sums, counts) in entries.items():
        means = np.where(counts[:, None] > 0, sums / np.maximum(counts, 1)[:, None], 1)
        data += string(name) + struct.pack("<ii", 1, means.size) + means.astype("<f4").tobytes()
    return data + (struct.pack("<i", 1) + string(dataset) if dataset else b"")
