"""Samplers as users write them, with each of the usual ways to keep state."""

import random


class Shuffling:
    """Keeps no state, and draws from the global generator or its own."""

    def __init__(self, length, generator=None):
        self.length, self.generator = length, generator

    def __len__(self):
        return self.length

    def __iter__(self):
        keys = list(range(self.length))
        (self.generator or random).shuffle(keys)
        return iter(keys)


class Resetting:
    """Counts its own passes, and rewinds when one ends."""

    def __init__(self, length):
        self.length, self.state = length, {"pass": 0, "at": 0}

    def __iter__(self):
        keys = random.Random(self.state["pass"]).sample(range(self.length), self.length)
        for key in keys[self.state["at"] :]:
            self.state["at"] += 1
            yield key
        self.state.update({"pass": self.state["pass"] + 1, "at": 0})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Seeking(Resetting):
    """Keeps the epoch in its state, and rewinds when that is set."""

    def set_epoch(self, epoch):
        self.state = {"pass": 100 * epoch, "at": 0}


class Skipping:
    """Starts over at each iter(), unless a state has just been loaded."""

    def __init__(self, length):
        self.length, self.given, self.skip = length, 0, 0

    def __iter__(self):
        self.given, self.skip = self.skip, 0
        while self.given < self.length:
            self.given += 1
            yield self.length - self.given

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.skip = state["given"]


class StatefulIterator:
    """Leaves the state to its iterator."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return _Counter(self.length)


class _Counter:
    def __init__(self, length):
        self.left = length

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]
