"""Files as people save them, and files that are not JSON Lines."""

import bz2
import gzip
import json
import lzma
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import DataLoader
from feedline.datasets import JsonLinesDataset
from feedline.datasets._json_lines import newlines, scan
from tests.datasets.tar.shards import zstd

BOM = "\ufeff".encode()
SAMPLES = [{"text": "one\u2028line\x85é\n"}, {"text": "", "ids": [1, 2]}, {"text": "\ufeff😀"}]
LINES = [json.dumps(sample, ensure_ascii=False).encode() for sample in SAMPLES]
PLAIN = b"\n".join(LINES) + b"\n"
FORMS = {
    "plain.jsonl": PLAIN,
    "crlf.jsonl": PLAIN.replace(b"\n", b"\r\n"),
    "bom.jsonl": BOM + PLAIN,
    "joined.jsonl": b"".join(BOM + line + b"\n" for line in LINES),
    "blanks.jsonl": BOM + b"\r\n\n" + b"\n \t\r\n\n".join(LINES) + b"\n\n  ",
    "indented.jsonl": b"".join(b"\t " + line + b" \n" for line in LINES),
    "unended.ndjson": PLAIN[:-1],
    "UPPER.JSONL": PLAIN,
    "members.Jsonl.GZ": gzip.compress(PLAIN[:9]) + gzip.compress(b"") + gzip.compress(PLAIN[9:]),
    "c4.json.gz": gzip.compress(BOM + PLAIN[:-1]),
    "frames.jsonl.zst": zstd.compress(PLAIN[:9]) + zstd.compress(PLAIN[9:]),
    "a.jsonl.bz2": bz2.compress(PLAIN),
    "a.jsonl.xz": lzma.compress(PLAIN),
    "misnamed.jsonl": gzip.compress(PLAIN),
    "misnamed.jsonl.gz": PLAIN,
}


def dataset_of(folder, data, name="a.jsonl"):
    (folder / name).write_bytes(data)
    return JsonLinesDataset(folder)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_samples(tmp_path, name):
    scanned = dataset_of(tmp_path, FORMS[name], name)
    assert list(scanned) == list(JsonLinesDataset(tmp_path)) == SAMPLES


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    files=st.lists(
        st.tuples(
            st.lists(st.sampled_from(["", " \r", "\ufeff", "bad"]) | st.integers(0, 200)),
            st.sampled_from(["", "\n", "\r\n"]),
            st.sampled_from([bytes, gzip.compress]),
        ),
        max_size=3,
    ),
    chunk=st.sampled_from([5, 64, 128, 1 << 20]),
)
def test_samples_and_line_numbers_are_right_wherever_chunks_end(tmp_path_factory, files, chunk):
    folder, expected = tmp_path_factory.mktemp("lines"), []
    for number, (kinds, ending, compress) in enumerate([([3], "", bytes), *files]):
        lines = [kind if isinstance(kind, str) else f' "{"é" * kind}"' for kind in kinds]
        (folder / f"{number}.jsonl").write_bytes(compress(("\n".join(lines) + ending).encode()))
        for line, kind in enumerate(kinds, 1):
            if kind == "bad":
                expected.append(f"{folder / str(number)}.jsonl, line {line}")
            elif isinstance(kind, int):
                expected.append("é" * kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(newlines, "_CHUNK", chunk)
        dataset = JsonLinesDataset(folder)

    def outcome(index):
        try:
            return dataset[index]
        except ValueError as error:
            return str(error).partition(", is not JSON")[0]

    assert list(map(outcome, range(len(dataset)))) == expected


@pytest.mark.parametrize("count", [0, 1, 10, 40, 4096])
def test_the_fast_search_finds_the_newlines_that_a_plain_one_does(count):
    rng = random.Random(count)
    for size in [*range(4096, 4200, 5), 2 * newlines._STEP + 3]:
        data = np.full(size, ord("x"), np.uint8)
        data[rng.sample(range(size), count)] = ord("\n")
        assert np.array_equal(newlines.line_ends(data.tobytes()), np.flatnonzero(data == 10) + 1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"text": "cut', "is not JSON: Unterminated string starting at column 10"),
        (b"{} {}", "is not JSON: Extra data at column 4"),
        ('{"text": "é"}'.encode("latin-1"), "is not UTF-8: .* at byte 11"),
        (b"\xef", "is not UTF-8"),
        (b"[" * 1_000_000, "can't be parsed"),
    ],
    ids=range(5),
)
def test_a_bad_line_is_named_or_skipped_and_counted(tmp_path, line, words):
    dataset = dataset_of(tmp_path, b'{"n": 0}\n\n' + line + b'\n{"n": 1}\n')
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3, {words}"):
        list(DataLoader(dataset, 3, num_workers=0))
    loader = DataLoader(dataset, 3, num_workers=0, on_error="skip")
    assert [batch["n"].tolist() for batch in loader] == [[0, 1]]
    assert loader.report().to_dict()["skipped_count"] == 1


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (json.dumps(SAMPLES).encode(), "holds one JSON array"),
        (BOM + b"\n" + json.dumps(SAMPLES, indent=2).encode(), "holds one JSON array"),
        (b"[" + b",\n".join(LINES) + b"]\n", "holds one JSON array"),
        (b"[\n[1, 2],\n[3]\n]", "holds one JSON array"),
        (json.dumps(SAMPLES[0], indent=2).encode(), "holds indented JSON"),
        (PLAIN.decode().encode("utf-16"), "is in UTF-16"),
        (PLAIN.decode().encode("utf-16-le"), "is in UTF-16"),
        (PLAIN.decode().encode("utf-16-be"), "is in UTF-16"),
        (PLAIN.decode().encode("utf-32"), "is in UTF-32"),
        (PLAIN.replace(b"\n", b"\r"), "ends its lines with carriage returns"),
        (b"[1]\r[2]\r", "ends its lines with carriage returns"),
    ],
    ids=range(11),
)
def test_a_file_that_is_not_json_lines_gets_the_cause(tmp_path, compress, data, words):
    (tmp_path / "good.jsonl").write_bytes(PLAIN)
    with pytest.raises(ValueError, match=rf"a\.jsonl {words}"):
        dataset_of(tmp_path, compress(data))


def test_each_line_may_be_an_array_even_in_a_last_file_of_one_line(tmp_path):
    (tmp_path / "b.jsonl").write_text("[5]\n")
    dataset = dataset_of(tmp_path, b"[1, 2\n[3]\n[4]\n")
    assert dataset.__getitems__([3, 1, 2]) == [[5], [3], [4]]
    with pytest.raises(ValueError, match="line 1, is not JSON"):
        dataset[0]


@pytest.mark.posix
@pytest.mark.parametrize(
    ("start", "words"),
    [(b"", "line 1, is longer"), (b"1\n\n", "line 3, is longer"), (b"[{", "one JSON array")],
)
def test_a_line_past_the_limit_is_refused_without_reading_it(tmp_path, monkeypatch, start, words):
    monkeypatch.setattr(scan, "LONGEST_LINE", 4 << 20)
    with (tmp_path / "a.jsonl").open("wb") as file:
        file.write(start + b"abcd" * bool(start))
        file.truncate(10**12)
    with pytest.raises(ValueError, match=words):
        JsonLinesDataset(tmp_path)


def test_a_line_may_be_as_long_as_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "LONGEST_LINE", 3 << 20)
    text = "x" * (scan.LONGEST_LINE - 3)
    assert list(dataset_of(tmp_path, gzip.compress(f'1\n"{text}"\n2'.encode(), 1))) == [1, text, 2]
    with pytest.raises(ValueError, match="line 2, is longer than the limit of 3 MiB"):
        dataset_of(tmp_path, f'1\n"{text}x"\n2'.encode())


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
def test_a_compressed_file_that_is_cut_anywhere_is_refused(tmp_path, compress):
    data = compress(PLAIN)
    for size in range(4, len(data), 5):
        with pytest.raises(OSError, match=r"a\.jsonl can't be decompressed.*offset"):
            dataset_of(tmp_path, data[:size])


def test_a_folder_leaves_out_plain_json_which_can_still_be_named(tmp_path):
    (tmp_path / "info.json").write_text('{"version": 2}')
    assert list(dataset_of(tmp_path, PLAIN)) == SAMPLES
    assert list(JsonLinesDataset(tmp_path / "*.json")) == [{"version": 2}]


@pytest.mark.parametrize("data", [b"", BOM, b"\n\r\n", gzip.compress(b"")])
def test_a_dataset_with_no_samples_warns(tmp_path, data):
    with pytest.warns(UserWarning, match=r"no samples in .*a\.jsonl"):
        dataset = dataset_of(tmp_path, data)
    assert list(DataLoader(dataset, 2, shuffle=True, num_workers=0)) == []


def test_indices_and_the_transform_are_checked(tmp_path):
    dataset = dataset_of(tmp_path, PLAIN)
    assert dataset.__getitems__(np.array([-1, 0, 0])) == [SAMPLES[2], SAMPLES[0], SAMPLES[0]]
    assert list(JsonLinesDataset(tmp_path, transform=len)) == [1, 2, 1]
    with pytest.raises(IndexError, match="index 3 is out of range"):
        dataset.__getitems__([0, 3])
    with pytest.raises(TypeError, match="indexed by integers"):
        dataset["text"]
    with pytest.raises(TypeError, match="transform must be a function"):
        JsonLinesDataset(tmp_path, transform="text")
