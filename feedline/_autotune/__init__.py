"""Chooses the kind and number of workers, and how far they load ahead, from the loop's timings."""
