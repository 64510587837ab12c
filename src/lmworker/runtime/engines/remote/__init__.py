"""Engines that are servers of their own. lmworker renders, and they turn ids into more ids."""
