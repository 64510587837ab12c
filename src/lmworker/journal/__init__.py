"""Everything that lmworker keeps in Redis: each job's record and events, and the queues.

An operation here is a generator that yields the steps it needs from Redis (see `steps`), so
that it is written once and runs on both the blocking link and the asyncio one.
"""
