"""The types of a report's values. The page docs/reference/report.md says what they mean."""

from __future__ import annotations

from typing import Literal, TypedDict

from feedline._autotune.measures import Kind

Bottleneck = Literal[
    "unknown",
    "step",
    "startup",
    "device",
    "handover",
    "sampler",
    "stragglers",
    "prefetch",
    "lanes",
    "collate",
    "storage",
    "cpu",
    "gil",
    "memory",
]
Transport = Literal["shared memory", "sockets", "Ray's object store"]
Index = int | str  # An index that isn't an integer is given as text.


class LoopSeconds(TypedDict):
    step: float
    wait: float
    startup: float
    blocked: float
    handover: float
    device: float
    overlapped: float


class LoadingSeconds(TypedDict):
    total: float
    read: float
    collate: float
    pack: float
    cpu: float
    waiting: float
    waiting_for_core: float


class MemoryBytes(TypedDict):
    per_worker: int | None
    per_worker_peak: int | None
    shared: int
    shared_peak: int
    per_batch: int


class NotKept(TypedDict):
    reads: int
    reason: str


class CacheFigures(TypedDict):
    path: str | None
    length: int
    samples: int
    bytes: int
    max_bytes: int
    hits: int
    misses: int
    hit_rate: float
    latest_hit_rate: float
    damaged: int
    not_kept: list[NotKept]


class SlowSample(TypedDict):
    index: Index
    seconds: float
    warming_up: bool


class Decision(TypedDict):
    time: float
    worker_mode: Kind
    num_workers: int
    prefetched_tasks: int
    batches_per_task: int
    reason: str


class Fault(TypedDict):
    time: float
    message: str


class SkippedSample(TypedDict):
    index: Index
    error: str


class ReportDict(TypedDict):
    bottleneck: Bottleneck
    advice: str
    notes: list[str]
    num_workers: int
    worker_mode: Kind | None
    transport: Transport | None
    epochs: int
    batches: int
    samples: int
    seconds: float
    samples_per_second: float
    wait_fraction: float
    loop: LoopSeconds
    loading: LoadingSeconds
    memory: MemoryBytes
    caches: list[CacheFigures]
    slowest: list[SlowSample]
    decision_count: int
    decisions: list[Decision]
    fault_count: int
    faults: list[Fault]
    skipped_count: int
    skipped: list[SkippedSample]
