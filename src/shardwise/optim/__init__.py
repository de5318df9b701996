"""The optimizers: one short file for each algorithm, on a common base."""
