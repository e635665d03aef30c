"""Recipe → resolved recipe and tokenized splits. Imports no torch."""
