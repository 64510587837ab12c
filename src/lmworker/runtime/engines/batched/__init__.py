"""Continuous batching over a paged KV pool."""
