"""Feeds mutated shards, indexes and caches to the parsers, with capped memory and CPU time."""

import gzip
import random
import resource
import sys
import tarfile
from collections import Counter
from pathlib import Path

import psutil

from feedline.datasets._storage import find
from feedline.datasets._storage.compression import DecompressionError
from feedline.datasets._tar import cache, dali, index
from feedline.datasets._tar.headers import ShardError, is_header
from tests.datasets.tar.shards import archive, read

MEMBERS = {"a.jpg": b"A" * 600, "a.cls": b"1", "é" * 70 + ".jpg": b"B", "d/c.txt": b""}
TOKENS = [b"\0", b" ", b"\n", b"-1", b"7" * 11, b"9" * 30, b"\x80" + b"\xff" * 11, b"/..", b"."]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, token = rng.randrange(len(data) + 1), rng.choice([*TOKENS, rng.randbytes(2)])
        data[at : at + rng.choice([len(token)] * 4 + [0, 512, len(data)])] = token
    return bytes(data)


def forge(data, rng):
    """Change a field of a header, and its checksum to match, so as to get past that."""
    at = rng.choice([at for at in range(0, len(data), 512) if is_header(data[at : at + 512])])
    header = bytearray(data[at : at + 512])
    field = rng.choice([0, 124, 156, 156, 157, 345])
    token = bytes([rng.choice(b"0125LKxgSM")]) if field == 156 else rng.choice(TOKENS)
    header[field : field + len(token)] = token
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return data[:at] + header + data[at + 512 :]


def main(folder, rounds):
    memory = psutil.Process().memory_info().vms + (300 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (30 + rounds // 50,) * 2)
    rng, outcomes = random.Random(0), Counter()
    forms = tarfile.GNU_FORMAT, tarfile.PAX_FORMAT
    shards = [archive(MEMBERS, format=form)[:6144] for form in forms]
    good = folder / "good.tar"
    good.write_bytes(shards[0])
    scanned = index.scan(find(good)[0])
    listing, cached = dali.dumps(scanned, ""), cache.dumps(scanned, "stamp")
    truth = {data for sample in read(good) for data in sample.values()}

    def attempt(what, number, data):
        path = folder / f"{number}.{what}"
        path.write_bytes(data)
        try:
            samples = read(path) if what == "tar" else read(good, index=path)
        except (ShardError, DecompressionError) as error:
            outcomes[what, "refused" if str(path) in str(error) else "unnamed"] += 1
        else:
            outcomes[what, "read"] += 1
            if what == "idx":
                assert {v for s in samples for k, v in s.items() if k != "__key__"} <= truth
        path.unlink()

    for number in range(rounds):
        shard = rng.choice(shards)
        attempt("tar", number, mutate(shard, rng))
        attempt("tar", number + rounds, forge(forge(shard, rng), rng))
        attempt("tar", number + 2 * rounds, mutate(gzip.compress(shard, mtime=0), rng))
        attempt("idx", number, mutate(listing, rng))
        try:
            loaded = cache.loads(mutate(cached, rng), "stamp", len(shards[0]))
        except ValueError:
            outcomes["cache", "refused"] += 1
        else:
            assert list(loaded.samples()) == list(scanned.samples())
    print(sorted(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
