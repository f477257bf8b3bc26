"""Encodes an image with llama.cpp's libmtmd, whose programs print no embeddings.

It runs as a script, because llama.cpp aborts on a bad file. The arguments are the model, its projector, a `.npy` file
with the image's bytes as (height, width, 3), and the `.npy` file to write. The structures are those of b9222.
"""

import ctypes
import shutil
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np

IMAGE_CHUNK = 1


class ModelParams(ctypes.Structure):
    _fields_ = (("opaque", c_void_p * 32),)


class ContextParams(ctypes.Structure):
    _fields_ = (
        *(("use_gpu", c_bool), ("print_timings", c_bool), ("n_threads", c_int)),
        *(("image_marker", c_char_p), ("media_marker", c_char_p), ("flash_attn_type", c_int), ("warmup", c_bool)),
        *(("image_min_tokens", c_int), ("image_max_tokens", c_int), ("cb_eval", c_void_p), ("user_data", c_void_p)),
    )


class Text(ctypes.Structure):
    _fields_ = (("text", c_char_p), ("add_special", c_bool), ("parse_special", c_bool))


def encode(model_file, projector_file, image):
    """Return the embeddings of the image's last chunk. A model that cuts images into tiles sees the whole one last."""
    programs = Path(shutil.which("llama-debug")).resolve().parent
    library = ctypes.CDLL(str(next((programs.parent / "lib").glob("libmtmd.*"))))

    def call(name, result, *arguments):
        function = getattr(library, name)
        function.restype = result
        value = function(*arguments)
        return c_void_p(value) if result is c_void_p else value

    call("ggml_backend_load_all_from_path", None, bytes(programs))
    call("llama_backend_init", None)
    defaults = call("llama_model_default_params", ModelParams)
    model = call("llama_model_load_from_file", c_void_p, model_file.encode(), defaults)
    params = call("mtmd_context_params_default", ContextParams)
    params.use_gpu, params.n_threads, params.warmup, params.image_min_tokens = False, 1, False, 1
    params.flash_attn_type = 0  # It would round the keys and values to float16.
    context = call("mtmd_init_from_file", c_void_p, projector_file.encode(), model, params)
    assert context, "llama.cpp cannot load the projector"
    bitmap = call("mtmd_bitmap_init", c_void_p, image.shape[1], image.shape[0], image.tobytes())
    chunks, text = call("mtmd_input_chunks_init", c_void_p), Text(params.media_marker, False, True)
    assert not call("mtmd_tokenize", c_int, context, chunks, ctypes.byref(text), ctypes.byref(bitmap), c_size_t(1))
    count = call("mtmd_input_chunks_size", c_size_t, chunks)
    every = [call("mtmd_input_chunks_get", c_void_p, chunks, c_size_t(number)) for number in range(count)]
    *_, chunk = (each for each in every if call("mtmd_input_chunk_get_type", c_int, each) == IMAGE_CHUNK)
    assert not call("mtmd_encode_chunk", c_int, context, chunk)
    shape = call("mtmd_input_chunk_get_n_tokens", c_size_t, chunk), call("llama_model_n_embd_inp", c_int, model)
    return np.ctypeslib.as_array(call("mtmd_get_output_embd", POINTER(c_float), context), shape)


if __name__ == "__main__":
    model, projector, image, output = sys.argv[1:]
    np.save(output, encode(model, projector, np.load(image)))
