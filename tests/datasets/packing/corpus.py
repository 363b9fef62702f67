"""Documents in which every token is different, so that any loss or repeat shows."""

import json
from collections import Counter

import numpy as np

from feedline import DataLoader
from tests.support import frozen

PAD, EOS, FIRST = 0, 1, 2


def documents(count, seed=0, longest=40, first=FIRST):
    ends = first + np.cumsum(np.random.default_rng(seed).integers(1, longest, count))
    return [list(range(start, end)) for start, end in zip([first, *ends], ends, strict=False)]


def loader(packed, batch_size=2, **options):
    return DataLoader(packed, batch_size, **{"num_workers": 0, "seed": 3, **options})


def epochs(source, count=1):
    """The batches of this many passes, in one list."""
    with source:
        return [batch for _ in range(count) for batch in source]


def same(batches, others):
    return list(map(frozen, batches)) == list(map(frozen, others))


def tokens(batches):
    """All but padding and EOS, in order."""
    ids = [token for batch in batches for token in np.asarray(batch["input_ids"]).ravel().tolist()]
    return [token for token in ids if token >= FIRST]


def pieces(batches):
    """Each stretch of a row that its position_ids mark as one document, apart from padding."""
    found = []
    for batch in batches:
        ids, positions = np.ravel(batch["input_ids"]), np.ravel(batch["position_ids"])
        starts = np.flatnonzero(positions == 0)
        assert not np.asarray(batch["position_ids"])[..., 0].any()
        for piece, own in zip(
            np.split(ids, starts[1:]), np.split(positions, starts[1:]), strict=True
        ):
            assert own.tolist() == list(range(len(piece)))
            found += [piece.tolist()] if piece[0] != PAD else []
    return found


def counts(batches):
    return Counter(tokens(batches))


def flat(docs):
    return [token for document in docs for token in document]


def saved(source):
    return json.loads(json.dumps(source.state_dict()))
