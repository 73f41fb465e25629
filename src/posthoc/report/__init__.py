"""What a sweep shows: the page, its plots and the terminal's table."""
