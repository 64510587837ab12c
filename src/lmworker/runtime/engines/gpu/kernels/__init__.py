"""Triton kernels, each behind a function of tensors.

Triton compiles a kernel again for an integer that is 1 or a multiple of 16, and that would stall
every job. So an argument is either fixed for a model, or marked `do_not_specialize`.
"""
