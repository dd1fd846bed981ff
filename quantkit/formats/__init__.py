"""Containers for quantized weights, and the folder that holds them."""
