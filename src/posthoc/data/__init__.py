"""Data sets and the resumable stream."""
