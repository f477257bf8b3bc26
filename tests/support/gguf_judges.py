"""Judges of a GGUF file: the `gguf` package's reader and decoders, and llama.cpp's programs."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import gguf
import pytest
import tokenizers

from hubquant.plugin_tools import loading

# Each character is one token of the tiny tokenizers. It is longer than their sliding windows.
PROMPT = "Sphinx-of*black,QUARTZ:judge/my+vow"


def require_llama_cpp():
    if not shutil.which("llama-debug"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama.cpp is not installed. `make test` installs it.")


def first_file(conversion):
    return conversion.output / next(iter(conversion.plan.artifacts[0].shards))


def tensors_in(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def types_in(file):
    return {name: tensor.tensor_type.name for name, tensor in tensors_in(file).items()}


def keys_in(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def decoded(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type).reshape(tensor.shape[::-1])


def distance_from(model, source, file):
    """The relative error of llama.cpp's logits after PROMPT, against those of a model in transformers."""
    require_llama_cpp()
    tokens = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(PROMPT).ids
    return loading.relative_error(loading.run_in_llama_cpp(file, PROMPT), loading.run_in_torch(model, tokens)[-1])


def run(program, *arguments):
    require_llama_cpp()
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


@contextmanager
def llama_server(*arguments):
    """Runs llama-server on loopback. Yields a function that posts to one of its routes, and returns the answer."""
    require_llama_cpp()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--parallel", 1, "--ctx-size", 512]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        data = json.dumps(body).encode() if body else None
        with opener.open(f"http://127.0.0.1:{port}/{route}", data, timeout=60) as answer:
            return json.load(answer)

    log = Path("llama-server.log")
    with log.open("wb") as output:
        server = subprocess.Popen(["llama-server", *map(str, (*flags, *arguments))], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while True:
            try:
                post("health")
                break
            except OSError:
                assert server.poll() is None, log.read_text(errors="replace")[-2000:]
                assert time.monotonic() < deadline, "llama-server did not start"
                time.sleep(0.05)
        yield post
    finally:
        server.kill()
        server.wait()


def token_ids(file, text):
    Path("prompt.txt").write_bytes(text.encode())
    listed = run("llama-tokenize", "--model", file, "--file", "prompt.txt", "--ids", "--no-escape", "--log-disable")
    return json.loads(listed)
