"""Tokenizers, masked-token models and their styles."""
