"""Arrays, sparse matrices, data frames and AnnData become checked matrices. Begin with `schema`."""
