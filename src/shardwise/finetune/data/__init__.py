"""From a data file to batches: records, examples, tokens on disk, and packed rows."""
