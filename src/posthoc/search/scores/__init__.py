"""One module for each way to score a candidate. `table` chooses among them."""
