"""The loops over a model's layers, and the state that lets them resume."""
