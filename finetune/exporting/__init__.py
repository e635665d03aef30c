"""Export of a run to other formats, with a model card."""
