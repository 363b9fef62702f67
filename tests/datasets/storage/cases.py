"""Files and datasets in object storage. test_remote.py runs these in a network namespace."""

import base64
import errno
import gzip
import itertools
import json
import os
import pickle
import random
import traceback
import zlib
from pathlib import Path

import aiohttp
import fsspec.asyn
import numpy as np
import pytest

from feedline import DataLoader
from feedline._cli import main
from feedline.datasets import JsonLinesDataset, TarDataset, TokenDataset
from feedline.datasets._storage import fetch, find
from feedline.datasets._storage.sequential import SequentialReader
from tests.datasets.storage.stores import KEY, SCHEMES, SECRET
from tests.datasets.storage.test_descriptors import no_descriptors
from tests.datasets.tar.shards import archive, labels, numbered, read, write_numbered
from tests.datasets.tokens.files import write_llm_c, write_megatron
from tests.support import epochs, output_of

DATA = random.Random(0).randbytes(300_000)
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)
retried_by_us = pytest.mark.parametrize("scheme", ["s3", "http"])


def one_file(store, scheme, data=DATA, **options):
    store.put("a b+é.bin", data)
    (file,) = find(store.url("a b+é.bin", scheme), (), store.options(scheme) | options)
    store.proxy.reset()
    return file


def shards(store, scheme, folder, lengths=(30, 0, 21), size=700, **options):
    store.put_folder(write_numbered(folder, lengths, size=size))
    url = store.url(f"s-{{000..{len(lengths) - 1:03}}}.tar", scheme)
    dataset = TarDataset(url, storage_options=store.options(scheme), **options)
    store.proxy.reset()
    return dataset


def shuffled(dataset, batch_size=8, **options):
    return DataLoader(dataset, batch_size, shuffle=True, **{"seed": 1, "num_workers": 0, **options})


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_urls_name_the_same_files_as_paths_on_a_disk(store, scheme, tmp_path):
    names = "a-09.tar a-10.tar a/z.tar notes.txt _day=1/c.TAR _x.tar _SUCCESS ._a.tar _tmp/b.tar"
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    store.put_folder(tmp_path, "d/")
    store.put("d/a/", b"")  # as consoles mark a folder
    store.put("d2/other.tar", b"")
    for pattern in ["", "/", "/notes.txt", "/a-{10..09}.tar", "/a-?9.tar", "/**/*.tar", "/a*"]:
        there = find(store.url("d" + pattern, scheme), (".tar",), store.options(scheme))
        here = find(f"{tmp_path}{pattern}", (".tar",))
        assert [(f.relative, f.size) for f in there] == [(f.relative, f.size) for f in here]


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("folder", ["[data]", "{a,d} [1]"])
def test_a_folder_with_brackets_is_found_as_on_a_disk(store, scheme, folder, tmp_path):
    for name in (f"{folder}/a.tar", f"{folder}/b[1].tar", f"{folder}/c/d.tar", "d/a.tar"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    store.put_folder(tmp_path)
    for pattern, expected in [
        ("/", "a.tar b[1].tar c/d.tar"),
        ("/*.tar", "a.tar b[1].tar"),
        ("/**/[ad].tar", "a.tar c/d.tar"),
        ("/{c,a*}", "c/d.tar a.tar"),
        ("/b[1].tar", "b[1].tar"),
    ]:
        there = find(store.url(folder + pattern, scheme), (".tar",), store.options(scheme))
        here = find(f"{tmp_path}/{folder}{pattern}", (".tar",))
        assert [(f.relative, f.size) for f in there] == [(f.relative, f.size) for f in here]
        assert [file.relative for file in there] == expected.split()


@every_scheme
def test_a_missing_object_is_named_at_once(store, scheme):
    store.put("a-1.tar", b"1")
    with pytest.raises(FileNotFoundError, match=rf"open {scheme}://\S*a-2\.tar: "):
        find(store.url("a-{1..2}.tar", scheme), (), store.options(scheme))


@every_scheme
def test_neighbouring_ranges_are_one_request(store, scheme):
    file = pickle.loads(pickle.dumps(one_file(store, scheme)))
    ranges = [(200_000, 100_000), (600, 50), (0, 100), (620, 10), (100_000, 0)]
    assert file.read_ranges(ranges) == [DATA[at : at + length] for at, length in ranges]
    # gcsfs lists the folder while it looks an object up, and that request may arrive this late.
    reads = [path for path, headers, _ in store.proxy.requests if "Range" in headers]
    assert (len(reads), store.proxy.bytes) == (2, 100_650)
    assert one_file(store, scheme, b"").open().read() == b""


def test_any_ranges_give_their_bytes(store):
    file, rng = one_file(store, "gs"), random.Random(1)
    forward = SequentialReader(file)
    for _ in range(20):
        ranges = [(rng.randrange(270_000), rng.randrange(30_000)) for _ in range(5)]
        expected = [DATA[at : at + length] for at, length in ranges]
        assert fetch([(file, *wanted) for wanted in ranges]) == expected
        assert [forward.read_at(*wanted) for wanted in ranges] == expected


def test_reading_forward_asks_ahead_and_for_each_byte_once(store):
    file = one_file(store, "gs", DATA * 20)
    forward = SequentialReader(file)
    assert b"".join(iter(lambda: forward.read(5000), b"")) == DATA * 20
    assert store.proxy.bytes == file.size
    assert len(store.proxy.requests) < 20


@pytest.mark.parametrize(
    ("scheme", "faults"),
    [
        ("s3", ["drop", "cut", "short", 500, 503, 429, "whole"]),
        ("http", ["drop", "cut", "short", 500, 503, 429]),
        ("gs", ["short", "cut"]),
    ],
)
def test_passing_faults_are_retried(store, scheme, faults):
    file = one_file(store, scheme)
    store.proxy.faults = iter(faults)
    assert file.read(1000, 5000) == DATA[1000:6000]
    assert len(store.proxy.requests) == len(faults) + 1


@retried_by_us
def test_a_stalled_reply_is_given_up_and_asked_for_again(store, scheme, monkeypatch):
    file = one_file(store, scheme)
    monkeypatch.setattr("feedline.datasets._storage.remote._SECONDS_TO_ANSWER", 1)
    store.proxy.faults = iter(["stall"])
    assert file.read(0, 10) == DATA[:10]


@retried_by_us
@pytest.mark.parametrize(
    ("fault", "attempts", "kind"),
    [(503, 8, OSError), ("cut", 8, OSError), (403, 1, PermissionError)],
)
def test_lasting_faults_end_in_an_error_that_says_where(store, scheme, fault, attempts, kind):
    file = one_file(store, scheme)
    store.proxy.faults = itertools.repeat(fault)
    with pytest.raises(kind, match=rf"5000 bytes at offset 1000 of {scheme}://.*\.bin"):
        file.read(1000, 5000)
    assert len(store.proxy.requests) == attempts


@every_scheme
def test_a_replaced_object_is_noticed(store, scheme):
    file = one_file(store, scheme)
    store.put("a b+é.bin", DATA[::-1])
    with pytest.raises(OSError, match=r"\.bin has changed"):
        file.read(0, 10)
    assert one_file(store, scheme, DATA[::-1]).stamp != file.stamp


def test_what_http_cannot_do_is_said(store):
    file = one_file(store, "http")
    store.proxy.faults = itertools.repeat("whole")
    for action in (lambda: file.read(5, 10), lambda: find(file.name)):
        with pytest.raises(OSError, match="ignores range requests"):
            action()
    with pytest.raises(ValueError, match="brace range"):
        find(store.url("*.tar", "http"))


def secret_ways(store):
    """Each way to give credentials, as a URL and options."""
    web, login = store.url("s.tar", "http"), f"://{KEY}:{SECRET}@"
    return [
        (store.url("s.tar"), store.options()),
        (store.url("s.tar").replace("://", login), {"endpoint_url": store.proxy.endpoint}),
        (web, store.options("http")),
        (web, {"auth": aiohttp.BasicAuth(KEY, SECRET)}),
        (web.replace("://", login), None),
        (f"{web}?key={KEY}&password={SECRET}", None),
        (store.presigned("s.tar"), None),
    ]


def assert_discreet(text):
    for secret in (KEY, "hush", "Signature", base64.b64encode(KEY.encode()[:18]).decode()):
        assert secret not in text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("way", range(7))
def test_credentials_reach_the_store_and_nothing_else(store, way, tmp_path):
    store.put("s.tar", archive(numbered(range(9))))
    url, options = secret_ways(store)[way]
    dataset = TarDataset(url, storage_options=options)
    path, headers, _ = store.proxy.requests[-1]
    with pytest.raises(AssertionError):
        assert_discreet(f"{path} {headers}")

    with shuffled(dataset, on_error="skip") as loader:
        store.proxy.faults = iter([403] * 6)
        assert 0 < sum(map(len, labels(loader))) < 9
        report = loader.report()
        assert_discreet(f"{dataset} {loader.state_dict()} {report} {report.to_dict()}")
    (cached,) = Path(os.environ["FEEDLINE_CACHE"], "tar").iterdir()
    assert_discreet(repr(zlib.decompress(cached.read_bytes().partition(b"\n")[2])))

    store.proxy.faults = itertools.repeat(403)
    for action in (lambda: list(shuffled(dataset)), lambda: find(url, (), options)):
        with pytest.raises(OSError, match=r"s\.tar") as caught:
            action()
        assert_discreet(chain_of(caught.value))


def chain_of(error):
    """Everything that the error leads to, suppressed or not."""
    shown = "".join(traceback.format_exception_only(error))
    linked = [link for link in (error.__cause__, error.__context__) if link is not None]
    return shown + repr(error) + "".join(map(chain_of, linked))


def test_clients_complaints_do_not_quote_credentials(store):
    store.put("s.tar", b"1")
    signed = f"{store.url('s.tar', 'http')}?Signature={SECRET}"
    for url, options, fault in [
        (signed, None, "drop"),
        (signed, {"raise_for_status": True}, 403),
        (signed, {"headers": {"Authorization": f"{SECRET}\n"}}, None),
        (signed.replace("://", f"://{KEY}:hush@["), None, None),
        (store.url("s.tar"), {**store.options(), "key": f"{KEY}\n"}, None),
        (store.url("s.tar"), {**store.options(), "endpoint_url": f"{KEY}:hush@nonsense"}, None),
        (store.url("s.tar", "gs"), {**store.options("gs"), "token": {"key": SECRET}}, None),
    ]:
        store.proxy.faults = itertools.repeat(fault)
        with pytest.raises(OSError, match=r"s\.tar") as caught:
            find(url, (), options)
        assert_discreet(chain_of(caught.value))


@retried_by_us
def test_an_epochs_bytes_do_not_depend_on_the_network(store, scheme, tmp_path, workers):
    dataset = shards(store, scheme, tmp_path, (12, 0, 11), shuffle_run=4)
    expected = labels(shuffled(TarDataset(tmp_path, shuffle_run=4)))
    faults = ["drop", None, "cut", "short", None, 503, None, "drop", "cut"]
    store.proxy.delay, store.proxy.faults = 0.02, iter(faults)
    assert labels(shuffled(dataset, **workers)) == expected
    assert len(store.proxy.requests) > len(faults)


@every_scheme
def test_forked_workers_leave_the_trainers_connections_alone(store, scheme, tmp_path):
    dataset = shards(store, scheme, tmp_path, (12, 11))
    expected = labels(shuffled(dataset))
    ours = {port for _, _, port in store.proxy.requests}
    store.proxy.reset()
    assert labels(shuffled(dataset, num_workers=2, worker_mode="process")) == expected
    assert ours.isdisjoint(port for _, _, port in store.proxy.requests)
    assert labels(shuffled(dataset)) == expected


def test_forked_workers_read_though_fsspec_keeps_its_parents_event_loop(store, tmp_path):
    """fsspec did that before 2025.3.2. Here each worker puts the loop back."""
    dataset = shards(store, "http", tmp_path, (12,))
    inherited = fsspec.asyn.loop[0], fsspec.asyn.iothread[0]

    def as_old_fsspec(_):
        fsspec.asyn.loop[0], fsspec.asyn.iothread[0] = inherited

    options = {"num_workers": 1, "worker_mode": "process", "worker_init_fn": as_old_fsspec}
    assert labels(shuffled(dataset, timeout=30, **options)) == labels(shuffled(dataset))


@retried_by_us
def test_a_shortage_of_descriptors_is_reported_as_that(store, scheme):
    file = one_file(store, scheme)
    if not (child := os.fork()):  # The proxy runs in this process, and needs descriptors too.
        try:
            file.read(0, 0)  # This makes a client, but no connection.
            with no_descriptors(), pytest.raises(OSError, match=r"\.bin.*ulimit -n") as caught:
                file.read(0, 1)
            os._exit(caught.value.errno)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == errno.EMFILE


def test_connections_keep_to_a_share_of_the_descriptor_limit(store):
    store.put("a.bin", DATA * 4)
    store.proxy.delay = 0.02
    output_of(f"""
        import resource
        from feedline.datasets._storage import find

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        (file,) = find({store.url("a.bin", "http")!r})
        file.read_ranges([(at, 1) for at in range(0, 1_000_000, 25_000)])
    """)
    assert len({port for _, _, port in store.proxy.requests}) <= 8


@pytest.mark.parametrize("order", [{}, {"shuffle_window": 64}], ids=str)
def test_ranks_fetch_each_byte_once_in_few_requests(store, tmp_path, order):
    dataset = shards(store, "gs", tmp_path, (100, 92), 20_000, **order)
    ranks = [shuffled(dataset, 32, shard=(rank, 2), num_workers=2) for rank in range(2)]
    seen = [number for loader in ranks for batch in loader for number in batch["cls"]]
    assert sorted(seen) == list(range(192))
    assert 192 * 20_000 < store.proxy.bytes <= sum(p.stat().st_size for p in tmp_path.iterdir())
    assert len(store.proxy.requests) < 192 / 6


def test_members_not_asked_for_are_not_fetched(store, tmp_path):
    dataset = shards(store, "gs", tmp_path, (10,), 20_000, fields="cls")
    assert next(iter(DataLoader(dataset, 10)))["cls"].tolist() == list(range(10))
    assert store.proxy.bytes == 10


def test_samples_taken_in_order_are_read_ahead(store, tmp_path):
    dataset = shards(store, "gs", tmp_path, (300, 300))
    assert list(dataset) == list(TarDataset(tmp_path))
    assert len(store.proxy.requests) < 60
    assert store.proxy.bytes <= sum(path.stat().st_size for path in tmp_path.iterdir())


def test_an_index_or_the_cache_spares_the_scan(store, tmp_path):
    expected = read(write_numbered(tmp_path, [40], size=20_000))
    store.put_folder(tmp_path)
    options = store.options()
    command = ["index", store.url(), "--out", str(tmp_path), "--storage-options"]
    assert main([*command, json.dumps(options)]) == 0
    store.put_folder(tmp_path)
    for index, most in [(store.url(), 100_000), (None, 1_000_000), (None, 0)]:
        store.proxy.reset()
        dataset = TarDataset(store.url(), index=index, decode=False, storage_options=options)
        assert store.proxy.bytes <= most
        assert dataset.__getitems__(range(40)) == expected


def test_compressed_and_truncated_shards_are_as_on_a_disk(store, tmp_path):
    write_numbered(tmp_path, [3], ".tar.zst", mode="w:zst")
    store.put_folder(write_numbered(tmp_path, [5, 7], ".tgz", mode="w:gz"))
    assert read(store.url(), storage_options=store.options()) == read(tmp_path)
    store.put("cut.tar", archive(numbered(range(3)))[:3300])
    with pytest.raises(OSError, match=r"s3://.*cut\.tar is truncated.*4096.*000001"):
        TarDataset(store.url(), storage_options=store.options())


def configured_urls(store, scheme, monkeypatch, *keys):
    """For the datasets that take no `storage_options`, and rely on fsspec's configuration."""
    monkeypatch.setitem(fsspec.config.conf, scheme, store.options(scheme))
    return [store.url(key, scheme) for key in keys]


@every_scheme
def test_json_lines_are_indexed_once_and_fetched_in_runs(store, scheme, monkeypatch):
    lines = "".join(f'{{"n": {n}, "text": "{"x" * 9000}"}}\n' for n in range(64)).encode()
    store.put("a.jsonl", lines)
    store.put("b.jsonl.gz", gzip.compress(lines))
    plain, compressed = configured_urls(store, scheme, monkeypatch, "a.jsonl", "b.jsonl.gz")
    both = JsonLinesDataset([plain, compressed])
    batches = DataLoader(both, 32, shuffle=True, num_workers=2, worker_mode="process")
    assert sorted(n for batch in batches for n in batch["n"]) == sorted([*range(64)] * 2)

    store.proxy.reset()
    dataset = JsonLinesDataset(plain)
    assert store.proxy.bytes <= 1
    batches = DataLoader(dataset, 32, shuffle=True, seed=0, num_workers=0)
    assert sorted(n for batch in batches for n in batch["n"]) == list(range(64))
    assert len(store.proxy.requests) <= 12


@every_scheme
def test_token_files_give_the_batches_that_they_give_on_a_disk(
    store, scheme, monkeypatch, tmp_path
):
    write_llm_c(tmp_path / "a.bin", range(50))
    write_megatron(tmp_path / "b.bin", [range(50, 70), range(70, 81)])
    np.arange(81, 100, dtype=np.uint16).tofile(tmp_path / "c.bin")
    store.put_folder(tmp_path)
    (url, megatron) = configured_urls(store, scheme, monkeypatch, "{a,b,c}.bin", "b.bin")
    remote, local = (TokenDataset(at, 8, dtype="uint16", shift=True) for at in (url, tmp_path))
    expected = epochs(local, 4, shuffle=True, num_workers=0, count=1)
    assert epochs(remote, 4, shuffle=True, num_workers=2, count=1) == expected
    assert TokenDataset(megatron, 31)[0]["input_ids"].tolist() == list(range(50, 81))

    store.proxy.faults = itertools.repeat(403)
    with pytest.raises(OSError, match=r"a\.bin.*while loading sample 0"):
        list(DataLoader(remote, 4, num_workers=0))


def test_options_for_json_lines_can_come_from_the_environment(store, monkeypatch):
    store.put("corpus/a.jsonl", b"1\n2\n")
    monkeypatch.setenv(
        "FSSPEC_S3", json.dumps({"anon": True, "endpoint_url": store.proxy.endpoint})
    )
    code = f"import feedline; print(*feedline.datasets.JsonLinesDataset({store.url('corpus/')!r}))"
    assert output_of(code) == "1 2\n"
