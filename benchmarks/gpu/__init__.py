"""The targets of `make gpu`, for a machine with a GPU and no network.

`__main__`, `targets`, `run`, `figures` and `carry` import only the standard library, so that a
missing package still leaves a report. Everything else runs as a step, in a process of its own.
"""
