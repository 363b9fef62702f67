"""Parquet files and tables, read a batch at a time. pyarrow is imported when one is opened."""

from feedline.datasets._tables.adapter import TableAdapter
from feedline.datasets._tables.datasets import ParquetDataset, TableDataset

__all__ = ["ParquetDataset", "TableAdapter", "TableDataset"]
