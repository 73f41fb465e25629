"""Scores of transformers models, on their own loaders, tokenizers and trainers."""
