"""Tensor files and adapters. Nothing here imports torch until it is asked for a whole tensor."""
