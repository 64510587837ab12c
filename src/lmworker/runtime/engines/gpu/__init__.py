"""The fast paths of an NVIDIA GPU: Triton kernels, fused layers and CUDA graphs.

Under `TRITON_INTERPRET=1`, all but the capture of a graph runs on the CPU too.
"""
