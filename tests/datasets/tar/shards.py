"""Writes shards for tests, and reads datasets back as plain values."""

import io
import sys
import tarfile

from feedline.datasets import TarDataset

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def archive(members, mode="w", **options):
    """`members` maps names to contents, or is a list of such pairs."""
    if mode == "w:zst":  # which tarfile knows only from Python 3.14 on
        return zstd.compress(archive(members, **options))
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, **options) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write(path, members, **options):
    path.write_bytes(archive(members, **options))
    return path


def payload(number, size=700):
    return (b"%07d," % number * size)[: size + number % 5]


def numbered(numbers, size=700):
    members = {}
    for number in numbers:
        members[f"{number:06}.bin"] = payload(number, size)
        members[f"{number:06}.cls"] = b"%d" % number
    return members


def write_numbered(folder, lengths, suffix=".tar", size=700, **options):
    first = 0
    for shard, length in enumerate(lengths):
        members = numbered(range(first, first + length), size)
        write(folder / f"s-{shard:03}{suffix}", members, **options)
        first += length
    return folder


def plain(sample):
    return {k: bytes(v) if isinstance(v, memoryview) else v for k, v in sample.items()}


def read(paths, **options):
    dataset = TarDataset(paths, **{"decode": False, **options})
    return [plain(dataset[index]) for index in range(len(dataset))]


def labels(batches):
    """Each batch's numbers, once its other fields are seen to match them."""
    numbers = []
    for batch in batches:
        numbers.append(batch["cls"].tolist())
        assert batch["__key__"] == [f"{number:06}" for number in numbers[-1]]
        assert batch["bin"] == [payload(number) for number in numbers[-1]]
    return numbers
