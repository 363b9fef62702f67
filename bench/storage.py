"""Race TarDataset against webdataset behind 20 ms of latency: `python -m bench.storage`.

The shards come from a server of our own that speaks HTTP, and enough of S3 to read. All of it runs
in a network namespace that has only loopback.
"""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import feedline
from bench import loopback
from bench.race import rounded, table
from bench.ratios import Ratio, verdict
from bench.search import cores, machine
from bench.shards import BATCH, SAMPLES, Contender, ours, race, shards, webdataset
from feedline.datasets import TarDataset

LATENCY = 0.020
MOST_FETCHED = 1.1  # times the shards' size, in an epoch


def serve(listener: socket.socket, sent: Any) -> None:
    from aiohttp import web

    files = {shard.name: shard for shard in shards()}

    async def reply(request: web.Request) -> web.FileResponse:
        await asyncio.sleep(LATENCY)
        path = files[request.match_info["name"]]
        if request.method == "GET":
            sent.value += len(range(path.stat().st_size)[request.http_range])
        return web.FileResponse(path)

    application = web.Application()
    application.router.add_get("/bucket/{name}", reply)
    web.run_app(application, sock=listener, print=None, access_log=None)


@contextmanager
def server() -> Iterator[tuple[str, Any]]:
    """Its address, and its count of the bytes that were asked for."""
    loopback.require()
    sent = multiprocessing.RawValue("q")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.get_context("fork").Process(target=serve, args=(listener, sent))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", sent
        finally:
            process.kill()


def fetched(source: dict[str, Any], sent: Any) -> tuple[float, float]:
    """How many times over the shards are fetched, by the first scan and by an epoch."""
    size, start = sum(shard.stat().st_size for shard in shards()), sent.value
    dataset = TarDataset(**source, decode=False)
    scanned = sent.value
    with feedline.DataLoader(dataset, BATCH, shuffle=True) as loader:
        labels = [int(label) for batch in loader for label in batch["cls"]]
    if sorted(labels) != list(range(SAMPLES)):
        sys.exit("the epoch did not hold each sample once")
    return (scanned - start) / size, (sent.value - scanned) / size


def compare(endpoint: str, sent: Any, rounds: int, seconds: float) -> None:
    urls = [f"{endpoint}/bucket/{shard.name}" for shard in shards()]
    sources: dict[str, dict[str, Any]] = {
        "feedline, http://": {"paths": urls},
        "feedline, s3://": {
            "paths": [url.replace(endpoint, "s3:/") for url in urls],
            "storage_options": {"endpoint_url": endpoint, "key": "any", "secret": "any"},
        },
    }
    traffic = {name: fetched(source, sent) for name, source in sources.items()}
    contenders: dict[tuple[str, str], Contender] = {
        ("webdataset", f"{count} workers"): partial(webdataset, urls, count)
        for count in (0, cores(), 2 * cores())
    }
    for name, source in sources.items():
        contenders[name, "auto"] = partial(ours, **source, decode=False)
    best = race(contenders, rounds, seconds)

    peer, setting = best["webdataset"]
    rows = [[f"webdataset, {setting}", rounded(statistics.median(peer)), "", "", "", ""]]
    for name, (scan, epoch) in traffic.items():
        rate, ratio = statistics.median(best[name][0]), Ratio.of(best[name][0], peer)
        met = verdict(ratio.value >= 1 and epoch <= MOST_FETCHED)
        rows.append([name, rounded(rate), str(ratio), f"{epoch:.2f}", f"{scan:.2f}", met])
    columns = ["Times webdataset (target: 1)", "Fetched per epoch (target: about 1)"]
    print(table(["Reader", "Samples/s", *columns, "Fetched by the first scan", "Verdict"], rows))
    print(f"\n{machine()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the length of a trial")
    options = parser.parse_args()
    loopback.enter("bench.storage")
    shards()
    with tempfile.TemporaryDirectory() as cache, server() as (endpoint, sent):
        os.environ.update(FEEDLINE_CACHE=cache, no_proxy="127.0.0.1")
        compare(endpoint, sent, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
