"""Networks and methods put together as phases and samplers."""
