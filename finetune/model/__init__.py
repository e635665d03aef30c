"""The configurable decoder, its task heads, and the packed batch format."""
