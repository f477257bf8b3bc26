"""A real Ollama on loopback, with its own model folder. It pulls nothing."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress

import httpx2
import pytest

_OPTIONS = {"num_thread": 1, "num_ctx": 512, "temperature": 0}


class Ollama:
    def __init__(self, home):
        if not shutil.which("ollama"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("Ollama is not installed. `make test` installs it.")
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        self._log, self._count = home / "log", 0
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "OLLAMA_HOST": address,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_MAX_LOADED_MODELS": "1",
            **({"TZ": os.environ["TZ"]} if "TZ" in os.environ else {}),  # A template may print the local date.
        }
        with self._log.open("w") as log:
            self._server = subprocess.Popen(["ollama", "serve"], env=self._environment, stdout=log, stderr=log)
        self._client = httpx2.Client(base_url=f"http://{address}/api/", timeout=120, trust_env=False)
        for _ in range(1200):
            with suppress(httpx2.TransportError):
                self._client.get("version")
                return
            if self._server.poll() is not None:
                break
            time.sleep(0.05)
        self.close()
        pytest.fail(self._log.read_text())

    def close(self):
        self._client.close()
        self._server.terminate()
        self._server.wait()

    def run(self, *arguments, folder=None):
        """Runs the `ollama` command, and returns what it prints."""
        done = subprocess.run(
            ["ollama", *arguments], env=self._environment, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL
        )
        assert done.returncode == 0, done.stderr.decode()[-1000:]
        return done.stdout.decode()

    def create(self, folder):
        """Imports a folder by its Modelfile, and returns the model's name."""
        self._count += 1
        self.run("create", name := f"model{self._count}", "-f", "Modelfile", folder=folder)
        return name

    def ask(self, route, model, options=None, **fields):
        request = {"model": model, "stream": False, "options": _OPTIONS | (options or {}), **fields}
        response = self._client.post(route, json=request)
        assert response.is_success, f"{response.text} See {self._log}."
        return response.json()

    def prompt(self, model, messages, **fields):
        """Returns the prompt that Ollama makes of a chat."""
        answer = self.ask("chat", model, messages=messages, truncate=False, _debug_render_only=True, **fields)
        return answer["_debug_info"]["rendered_template"]

    def log_probabilities(self, model, prompt):
        """Returns the 20 likeliest next tokens with their log-probabilities, which no sampling setting changes."""
        fields = {"prompt": prompt, "raw": True, "logprobs": True, "top_logprobs": 20}
        for seed in range(1, 40):  # Ollama reports nothing if the token that it draws is half a character.
            options = {"num_predict": 1, "temperature": 5, "top_k": 200, "top_p": 1, "seed": seed}
            if drawn := self.ask("generate", model, options, **fields).get("logprobs"):
                return [(each["token"], each["logprob"]) for each in drawn[0]["top_logprobs"]]
        pytest.fail("Ollama gave no log-probabilities.")
