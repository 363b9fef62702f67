"""A dataset whose batches are large enough for a copy to the GPU to take a while."""

import numpy as np

BATCHES = 40
EXPECTED = [[4 * n, 4 * n + 3] for n in range(BATCHES)]  # the least and greatest of each batch of 4


class Rows:
    def __len__(self):
        return 4 * BATCHES

    def __getitem__(self, index):
        return {"x": np.full(1 << 20, index, np.float32), "label": index, "name": str(index)}
