"""Named prompt caches: a prefix's keys and values, in a file that outlives the worker."""
