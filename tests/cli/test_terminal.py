"""Any encoding, file name or closed stream works, or fails with one message."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import hubquant

HUBQUANT = f"{shlex.quote(sys.executable)} -m hubquant"


def shell(line, **environment):
    return subprocess.run(["sh", "-c", line], capture_output=True, env=os.environ | environment)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["latin-1", "ascii"])
def test_a_narrow_encoding_gets_what_it_can_show(tiny, encoding):
    tiny(name="模型")
    done = shell(
        f"{HUBQUANT} plan 模型 && {HUBQUANT} convert 模型 -o 出 && {HUBQUANT} --help", PYTHONIOENCODING=encoding
    )
    assert done.returncode == 0, done.stderr
    assert b"Bits by layer" in done.stdout


def test_names_that_are_not_utf_8_convert_and_publish(hub, tiny, cli):
    source = tiny().rename(os.fsdecode(b"mod\xe8le"))
    (source / os.fsdecode(b"LICENSE\xff")).write_text("Free.")
    outcome = cli("convert", source, "-o", os.fsdecode(b"sorti\xe9"), "--push")
    assert outcome.status == 0, outcome.err
    assert cli("verify", os.fsdecode(b"sorti\xe9"), "--source", source).status == 0


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", ["plan tiny --json", "plan tiny", "--help"])
def test_output_that_cannot_be_written_is_one_error(tiny, arguments):
    tiny()
    done = shell(f"{HUBQUANT} {arguments} >/dev/full")
    assert done.returncode == 1
    assert done.stderr == b"error: Standard output could not be written (No space left on device).\n"


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["2>&-", "2</dev/null", ">&- 2>&- <&-"])
def test_a_closed_standard_error_does_not_stop_a_conversion(tiny, redirection):
    tiny()
    assert shell(f"{HUBQUANT} convert tiny -o out {redirection}").returncode == 0
    assert hubquant.verify("out").tensors


def test_a_log_whose_reader_has_gone_does_not_stop_a_conversion(tiny):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [sys.executable, "-m", "hubquant", "convert", tiny(), "--method", "rtn"], stderr=writing, stdout=subprocess.PIPE
    )
    assert done.returncode == 0
    assert b"Verified" in done.stdout
