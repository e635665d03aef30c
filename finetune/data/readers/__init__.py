"""Files and Hub datasets → tables, with one module per format."""
