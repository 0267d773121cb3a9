"""These modules read records, render and tokenize them, and pack the sequences into micro-batches."""
