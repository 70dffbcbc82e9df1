import os
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner._core.errors import InputError
from tuner._core.text import MAX_CHARACTERS, open_text, read_text

ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(st.lists(st.sampled_from(["1", "4096", "4\xa0096", "16×64×8", '"é"', "Größe €", "\r\n"]), max_size=40))
def test_every_promised_encoding_gives_the_same_text(tmp_path, encoding, cells):
    text = ",".join(["m", "n", "k\r\n", *cells])
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text.replace("\r\n", "\n")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_pipe_is_not_judged_by_the_first_bytes_to_arrive(encoding):
    text, (reading, writing) = "1,2,3\n" * 50_000 + "16×64×8\n", os.pipe()

    def write():
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(text.encode(encoding))

    threading.Thread(target=write).start()
    assert read_text(Path(f"/dev/fd/{reading}")) == text
    os.close(reading)


def test_a_long_file_streams_though_its_sample_ends_within_a_character(tmp_path):
    (tmp_path / "file").write_text(text := "██▏\n" * (MAX_CHARACTERS // 9), "utf-8")
    with open_text(tmp_path / "file") as file:
        assert file.read() == text


@pytest.mark.parametrize(
    ("data", "cause"), [(b"x" * (MAX_CHARACTERS + 1), "over 8 MiB"), (bytes(99), "not a text")], ids=["long", "binary"]
)
def test_what_is_too_long_or_not_text_is_refused(tmp_path, data, cause):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / "file")
