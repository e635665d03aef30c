from finetune.architecture.patterns import parse_pattern


def build_pattern(form, size, summary_size=1):
    """Parse one of `PATTERN_FORMS`, with N = `size` and C = `summary_size`."""
    return parse_pattern(form.replace("N", str(size)).replace("C", str(min(summary_size, size))))
