"""Tables → records, targets and splits."""
