"""Adversarial generators of images and short clips."""
