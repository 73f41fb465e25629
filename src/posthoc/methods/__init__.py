"""Losses, samplers and guidance as pure functions."""
