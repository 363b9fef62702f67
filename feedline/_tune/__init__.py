"""Chooses a worker count before training, by timing throwaway loaders on a subset."""
