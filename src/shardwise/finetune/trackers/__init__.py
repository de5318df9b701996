"""Report a run to the experiment trackers of `--report-to`, through their own libraries."""
