"""Unlabeled text → tokenized documents and pre-training examples."""
