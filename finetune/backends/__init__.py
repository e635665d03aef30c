"""Device selection, memory limits, distributed state and device-specific kernels."""
