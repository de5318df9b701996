"""The contenders: one module for each suite, ending in the table of its rows."""
