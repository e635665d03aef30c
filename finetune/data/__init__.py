"""Reads files and Hub datasets into rows, labels and splits."""
