"""Command handlers: each `run_NAME` calls `multibox.NAME` and prints its result.

A module's `OPTION_TYPES` lists the options whose type on the command line differs from their type
in Python. Heavy libraries are imported lazily, to keep start-up fast.
"""
