"""Bringing state to the compute and back, and overlapping that with training.

A *slot* is one parameter with its state. It is cut into *pieces* of whole rows. A *job* does one
thing to a run of pieces, which is a *chunk*. The *pipeline* runs jobs on *lanes*.
"""
