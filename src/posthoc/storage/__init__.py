"""Files: atomic writes, tensor formats, text and the cache."""
