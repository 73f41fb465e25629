"""Adapters on a diffusers pipeline: training one, reading any trainer's files, and applying them."""
