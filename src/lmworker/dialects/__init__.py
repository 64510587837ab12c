"""Other providers' APIs as lmworker's jobs, each in a folder of its own. Nothing here does I/O.

A folder's `shapes.py` declares its requests and replies, for validation and for `/openapi.json`.
"""
