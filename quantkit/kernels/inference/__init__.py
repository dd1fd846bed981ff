"""Kernels that run a quantized model. `gpu` has them in Triton, `twins` in plain torch, and `cpu` on torch's own."""
