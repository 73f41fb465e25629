"""diffusers' pipelines and their adapters."""
