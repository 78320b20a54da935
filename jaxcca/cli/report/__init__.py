"""What `jaxcca fit --report` writes: a page of results, methods and pictures, and each table as CSV."""
