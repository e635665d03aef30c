"""The stored format of a run directory: manifest, log, locks and atomic writes."""
