"""A whole forward pass of a Llama-like model as one call into machine code, for x86-64 CPUs.

Numba compiles it on the machine where it runs, so users need no compiler. Each number is
summed in one fixed order, so a token's logits are the same to the bit in any batch.
"""
