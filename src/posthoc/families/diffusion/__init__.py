"""Denoising models that posthoc trains: diffusion, flows, enlargers, six views, and their students."""
