"""The larger tables of rows. A small one is in its suite."""
