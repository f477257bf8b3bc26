"""The parsers and the writer of llama.cpp's importance matrices."""

import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from hubquant.errors import InputError
from hubquant.formats.gguf.imatrix_file import Entry, ImatrixText, check_is_imatrix, encode_imatrix, parse_imatrix
from support.gguf_judges import keys_in
from support.imatrices import dat_bytes, entries_in, write_gguf

ENTRIES = {
    "blk.0.attn_q.weight": Entry(np.arange(1, 6, dtype=np.float32)[None], np.array([512.0])),
    "blk.0.ffn_up_exps.weight": Entry(np.arange(6, dtype=np.float32).reshape(2, 3), np.array([512.0, 512.0])),
}
LAYOUTS = {"gguf": encode_imatrix(ENTRIES, ImatrixText(("wiki.txt",), 1)), "dat": dat_bytes(ENTRIES)}


@st.composite
def entry(draw):
    matrices, columns = draw(st.integers(1, 4)), draw(st.integers(1, 20))
    counts = draw(arrays(np.int64, matrices, elements=st.integers(0, 2**24)))
    return Entry(draw(arrays(np.float32, (matrices, columns))), counts)


names = st.from_regex(r"blk\.[0-9]{1,2}\.[a-z_]{1,12}\.weight", fullmatch=True)
texts = st.builds(ImatrixText, st.tuples(st.text("ab .é", min_size=1)), st.integers(0, 2**32 - 1), st.integers(0, 9999))


@settings(max_examples=40)
@given(st.dictionaries(names, entry(), min_size=1, max_size=4), texts)
def test_a_written_matrix_is_read_back_bit_for_bit(entries, text):
    parsed = parse_imatrix("x", encode_imatrix(entries, text))
    assert (parsed.text, parsed.entries.keys()) == (text, entries.keys())
    for name, (sums, counts) in entries.items():
        assert parsed.entries[name].sums.tobytes() == sums.tobytes()
        assert parsed.entries[name].counts.tolist() == counts.tolist()


def test_the_gguf_package_reads_our_file_and_we_read_its_file():
    Path("ours.gguf").write_bytes(LAYOUTS["gguf"])
    assert keys_in("ours.gguf").items() >= {"general.type": "imatrix", "imatrix.chunk_size": 512}.items()
    theirs = parse_imatrix("x", write_gguf("theirs.gguf", entries_in("ours.gguf")).read_bytes())
    assert [e.sums.tolist() for e in theirs.entries.values()] == [e.sums.ravel().tolist() for e in ENTRIES.values()]


@pytest.mark.parametrize("dataset", ["", "wiki.txt"])
def test_a_dat_file_gives_the_same_sums_with_or_without_its_ending(dataset):
    parsed = parse_imatrix("x", dat_bytes(ENTRIES, dataset))
    assert [e.sums.tolist() for e in parsed.entries.values()] == [e.sums.ravel().tolist() for e in ENTRIES.values()]
    assert "".join(parsed.text.datasets) == dataset


@pytest.mark.parametrize("path", ["/home/me/wiki.txt", "C:\\Users\\me\\wiki.txt", "../me/wiki.txt"])
def test_no_folder_is_written(path):
    assert parse_imatrix("x", encode_imatrix(ENTRIES, ImatrixText((path,)))).text.datasets == ("wiki.txt",)


@pytest.mark.parametrize("data", [LAYOUTS["gguf"].rstrip(b"\0"), dat_bytes(ENTRIES, "")], ids=LAYOUTS)
def test_every_truncation_is_refused(data):
    for length in range(len(data)):
        with pytest.raises(InputError, match=r"^x "):
            parse_imatrix("x", data[:length])


@settings(max_examples=300)
@given(st.sampled_from(list(LAYOUTS)), st.integers(0, 600), st.binary(min_size=1, max_size=8))
def test_damage_gives_an_input_error_or_a_matrix_that_can_be_written(layout, position, damage):
    data = LAYOUTS[layout]
    position %= len(data)
    with suppress(InputError):
        parsed = parse_imatrix("x", data[:position] + damage + data[position + len(damage) :])
        assert all(sums.size and sums.size % counts.size == 0 for sums, counts in parsed.entries.values())
        assert encode_imatrix(ENTRIES, parsed.text).startswith(b"GGUF")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n", "LFS pointer"),
        (b"<!DOCTYPE html><html>", "no importance matrix"),
        (struct.pack("<i", 2**31 - 1) + dat_bytes(ENTRIES, "")[4:], "truncated"),
        (struct.pack("<i", -1) + LAYOUTS["dat"][4:], "no entries"),
        (LAYOUTS["dat"].replace(struct.pack("<ii", 1, 5), struct.pack("<ii", 1, 2**31 - 1)), "wrong length"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "past the end"),
        (LAYOUTS["gguf"].replace(b"q.weight.counts", b"k.weight.counts"), "5 sums and 0 counts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_and_huge_counts_are_refused_by_their_cause(data, words):
    with pytest.raises(InputError, match=words):
        parse_imatrix("x", data)


def test_a_large_model_is_refused_by_its_header():
    header, lengths = LAYOUTS["gguf"].replace(b"\x07" + bytes(7) + b"imatrix", b"\x05" + bytes(7) + b"model", 1), []

    def read(offset, length):
        lengths.append(length)
        return header[offset : offset + length].ljust(length, b"\0")

    with pytest.raises(InputError, match="is a GGUF model"):
        check_is_imatrix("x", 50 * 10**9, read)
    assert sum(lengths) < 10**7
