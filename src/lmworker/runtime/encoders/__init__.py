"""Embedding models and cross-encoders: one forward pass for each text, and no KV cache."""
