"""The public functions and the scikit-learn estimator."""
