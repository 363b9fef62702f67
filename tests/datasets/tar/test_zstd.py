"""zstd shards, in the forms that its tools write."""

import struct

import pytest

from feedline.datasets import TarDataset
from tests.datasets.tar.shards import archive, numbered, read, write, zstd

WHOLE = archive(numbered(range(9)))
PIECES = [WHOLE[at : at + 3000] for at in range(0, len(WHOLE), 3000)]


def skippable(data, kind=0):
    return struct.pack("<II", 0x184D2A50 + kind, len(data)) + data


def streamed(data, **parameters):
    """Without the size in its header, so that the window is not cut down to fit."""
    options = {zstd.CompressionParameter[name]: value for name, value in parameters.items()}
    compressor = zstd.ZstdCompressor(options=options)
    return compressor.compress(data) + compressor.flush()


FRAMES = [zstd.compress(piece) for piece in PIECES]
FORMS = {
    "one frame": zstd.compress(WHOLE),
    "several frames": b"".join(FRAMES),
    "pzstd": b"".join(skippable(struct.pack("<I", len(frame))) + frame for frame in FRAMES),
    "long skippable frames": skippable(bytes(300_000), 15) + b"".join(FRAMES) + skippable(b"", 14),
    "long window": streamed(WHOLE, window_log=28, compression_level=1),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_samples_of_the_plain_tar(tmp_path, form):
    (tmp_path / "plain.tar").write_bytes(WHOLE)
    (tmp_path / "packed").write_bytes(FORMS[form])
    scanned, cached = read(tmp_path / "packed"), read(tmp_path / "packed")
    assert scanned == cached == read(tmp_path / "plain.tar")


@pytest.mark.parametrize("pattern", ["", "*", "**/s*z*"])
def test_folders_and_globs_find_every_spelling(tmp_path, pattern):
    for number, suffix in enumerate(["tar.zst", "TAR.ZSTD", "tzst"]):
        write(tmp_path / f"sz{number}.{suffix}", numbered([number]), mode="w:zst")
    assert [sample["cls"] for sample in TarDataset(tmp_path / pattern)] == [0, 1, 2]


@pytest.mark.parametrize("form", ["one frame", "several frames", "pzstd"])
def test_a_shard_cut_anywhere_is_refused_or_has_lost_only_padding(tmp_path, form):
    for size in range(4, len(FORMS[form]), 23):
        shard = tmp_path / f"{size}.tar.zst"
        shard.write_bytes(FORMS[form][:size])
        try:
            outcome = [sample["cls"] for sample in TarDataset(shard)]
        except OSError as error:
            outcome = str(error)
        assert outcome == list(range(9)) or (shard.name in outcome and "offset" in outcome)


def test_a_wrong_checksum_is_an_error(tmp_path):
    (tmp_path / "s.tzst").write_bytes(streamed(WHOLE, checksum_flag=1)[:-4] + bytes(4))
    with pytest.raises(OSError, match=r"s\.tzst can't be decompressed.*checksum"):
        TarDataset(tmp_path)
