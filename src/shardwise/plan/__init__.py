"""Estimate a run's memory and step time from the model's config, and choose what fits.

A `Request` holds the user's flags, and a `Workload` adds the model's sizes and the machine. A
`Placement` is one way to run it: a value for every memory and speed flag. A `Plan` is a placement
with its estimates from `memory` and `timing`, and `search` picks the best plan of the `choices`.

`memory` adds up `tiers`, which is exact, and `transient`, which is estimated from `activations`.
`timing` divides the FLOPs and bytes of `traffic` by assumed speeds.
"""
