"""The in-memory Dataset, its readers, and the batches made from it."""
