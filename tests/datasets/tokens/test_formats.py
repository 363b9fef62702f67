"""What each format's files hold, and the files that are refused."""

import numpy as np
import pytest

from feedline.datasets import TokenDataset
from tests.datasets.tokens.files import (
    WITH_A_TYPE,
    write_bare,
    write_llm_c,
    write_megatron,
    write_megatron_in_two,
    write_npy,
)


def tokens_of(paths, **options):
    return [sample["input_ids"].item() for sample in TokenDataset(paths, 1, **options)]


@pytest.mark.parametrize(
    ("write", "dtype"),
    [
        *((write_llm_c, dtype) for dtype in ("uint16", "uint32")),
        *((write_megatron_in_two, dtype) for dtype in ("uint8", "uint16", "int32", "int64")),
        *((write_npy, dtype) for dtype in ("uint16", ">i4", "int64")),
    ],
)
def test_a_file_that_states_its_type_needs_no_dtype(tmp_path, write, dtype):
    tokens = [0, 1, 2, 3, np.iinfo(dtype).max]
    path = write(tmp_path / "a.bin", tokens, dtype)
    assert tokens_of(path) == tokens_of(path, dtype=np.dtype(dtype).name) == tokens


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a"])
def test_a_bare_file_needs_dtype_whatever_its_name(tmp_path, name):
    path = write_bare(tmp_path / name, [35615, 7, 65535])  # It starts like a gzip file.
    assert tokens_of(path, dtype=np.uint16) == [35615, 7, 65535]
    with pytest.raises(ValueError, match=f"{name} has no header.*dtype="):
        TokenDataset(path, 1)


@pytest.mark.parametrize("write", WITH_A_TYPE)
@pytest.mark.parametrize("dtype", ["int16", "uint32"])
def test_a_dtype_that_contradicts_the_file_is_an_error(tmp_path, write, dtype):
    with pytest.raises(ValueError, match=rf"dtype is {dtype}, but .*a\.bin holds uint16"):
        TokenDataset(write(tmp_path / "a.bin", range(8)), 2, dtype=dtype)


@pytest.mark.parametrize("write", WITH_A_TYPE)
def test_a_file_that_is_cut_or_extended_is_an_error(tmp_path, write):
    path = write(tmp_path / "a.bin", range(8))
    data = path.read_bytes()
    for size in [*range(6, len(data), 7), len(data) - 2]:
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"a\.bin .*truncated"):
            TokenDataset(path, 1, dtype="uint16")
    path.write_bytes(data + data)
    with pytest.raises(ValueError, match=r"a\.bin is too long"):
        TokenDataset(path, 1)


def test_a_bare_file_that_ends_inside_a_token_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"a\.bin is truncated, or dtype is wrong"):
        TokenDataset(write_bare(tmp_path / "a.bin", range(3)), 1, dtype="uint32")


def test_a_megatron_index_that_is_cut_anywhere_is_an_error(tmp_path):
    path, index = write_megatron(tmp_path / "a.bin", [[1, 2], [3]]), tmp_path / "a.idx"
    data = index.read_bytes()
    for size in range(len(data)):
        index.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"a\.idx is truncated"):
            TokenDataset(path, 1, dtype="uint16")


def test_megatron_files_are_found_by_folder_glob_or_name(tmp_path):
    write_megatron(tmp_path / "web.v2.bin", [[1, 2], [], [3]], modes=True)
    write_megatron(tmp_path / "empty.bin", [])
    for paths in (tmp_path, tmp_path / "*", tmp_path / "web.v2.bin"):
        assert tokens_of(paths) == [1, 2, 3]
    with pytest.raises(ValueError, match=r"web\.v2\.idx is an index. Name the \.bin"):
        TokenDataset(tmp_path / "web.v2.idx", 1, dtype="uint16")


def test_an_index_of_another_tool_is_ignored(tmp_path):
    (tmp_path / "a.idx").write_text("0 2\n")
    assert tokens_of(write_bare(tmp_path / "a.bin", [4, 5]), dtype="uint16") == [4, 5]


def test_the_rows_of_an_array_are_laid_end_to_end(tmp_path):
    assert tokens_of(write_npy(tmp_path / "a.npy", [[1, 2, 3], [4, 5, 6]])) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.ones(4, np.float32), "holds float32"),
        (np.array([[1], [2, 3]], object), "holds object"),
        (np.ones((2, 3), int, order="F"), "Fortran order"),
    ],
)
def test_an_array_that_is_not_a_sequence_of_tokens_is_refused(tmp_path, array, words):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=words):
        TokenDataset(tmp_path, 1)


@pytest.mark.parametrize(
    ("write", "name", "offset"), [(write_llm_c, "a.bin", 4), (write_megatron_in_two, "a.idx", 9)]
)
def test_an_unknown_version_is_refused(tmp_path, write, name, offset):
    write(tmp_path / "a.bin", range(8))
    with (tmp_path / name).open("r+b") as file:
        file.seek(offset)
        file.write(b"\3")
    with pytest.raises(ValueError, match=f"{name} .*version 3"):
        TokenDataset(tmp_path, 1, dtype="uint16")


@pytest.mark.parametrize("name", ["meta.pkl", "train.bin.gz", "input.txt", "0.ds.index"])
def test_a_glob_does_not_turn_other_files_into_tokens(tmp_path, name):
    write_bare(tmp_path / "train.bin", [1, 2])
    (tmp_path / name).write_bytes(b"1234")
    assert tokens_of(tmp_path, dtype="uint16") == [1, 2]
    with pytest.raises(ValueError, match=f"{name} is not a token file"):
        TokenDataset(tmp_path / "*", 1, dtype="uint16")


def test_a_file_that_git_lfs_has_not_fetched_is_refused(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 400000\n"
    (tmp_path / "a.bin").write_text(pointer)
    with pytest.raises(ValueError, match=r"a\.bin is a Git LFS pointer"):
        TokenDataset(tmp_path, 1, dtype="uint8")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"seq_len": 0}, ValueError, "seq_len must be at least 1"),
        ({"seq_len": 2.0}, TypeError, "seq_len"),
        ({"seq_len": 8, "shift": True}, ValueError, "only 8 tokens.*needs 9"),
        ({"shift": 2}, TypeError, "shift"),
        ({"dtype": "float16"}, ValueError, "dtype must be an integer type"),
        ({"dtype": "tokens"}, TypeError, "dtype must be an integer type"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        TokenDataset(write_npy(tmp_path / "a.npy", range(8)), **{"seq_len": 2, **options})
