"""Writes token files in each format, as its own tools do."""

import struct

import numpy as np

MEGATRON_CODES = {"uint8": 1, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def write_bare(path, tokens, dtype="uint16"):
    np.array(tokens, dtype).tofile(path)
    return path


def write_npy(path, tokens, dtype="uint16"):
    with path.open("wb") as file:  # Given a name, NumPy would add a suffix to it.
        np.save(file, np.array(tokens, dtype))
    return path


def write_llm_c(path, tokens, dtype="uint16"):
    header = np.zeros(256, "<i4")
    header[:2] = {"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype]
    header[2] = len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())
    return path


def write_megatron(path, documents, dtype="uint16", modes=False):
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (lengths.cumsum() - lengths).astype("<i8") * np.dtype(dtype).itemsize
    boundaries = np.arange(len(documents) + 1, dtype="<i8")
    header = struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(boundaries))
    arrays = lengths.tobytes() + offsets.tobytes() + boundaries.tobytes()
    index = b"MMIDIDX\0\0" + header + arrays + bytes(len(lengths) * modes)
    path.with_suffix(".idx").write_bytes(index)
    return write_bare(path, [token for document in documents for token in document], dtype)


def write_megatron_in_two(path, tokens, dtype="uint16"):
    return write_megatron(path, [tokens[:3], tokens[3:]], dtype)


WITH_A_TYPE = [write_npy, write_llm_c, write_megatron_in_two]
