"""Reading tables and lines from files, and writing results to them."""
