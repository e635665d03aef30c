"""The TF-IDF baseline: a linear SVM on word unigrams and bigrams, with a bounded training cost."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from finetune.data.labeled.records import Record
from finetune.data.labeled.targets import EncodedLabels, Target
from finetune.metrics.builtin import EvalPrediction
from finetune.metrics.scorers import get_scorer

MAX_LABEL_COUNT = 500  # one classifier is fitted per label
MAX_TEXT_LENGTH = 5000  # characters
MAX_TRAINING_CHARACTERS = 2_000_000
MAX_CHARACTER_LABEL_PRODUCT = 60_000_000  # the solver's time is proportional to it
MAX_FEATURE_COUNT = 100_000
MAX_ITERATIONS = 100
SOLVER_TOLERANCE = 0.1  # LIBLINEAR's own default for the dual problem

_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han: each character is a token
_TOKEN_PATTERN = rf"[^\W{_UNSPACED_SCRIPTS}]+|\S"


@dataclass(frozen=True)
class LinearBaseline:
    """A fitted baseline. `row_count` is the number of rows that it was trained on."""

    target: Target
    vectorizer: Any
    classifier: Any
    row_count: int

    @classmethod
    def fit(cls, target: Target, records: Sequence[Record], labels: EncodedLabels) -> Self | None:
        """Fit the baseline to the training split, or to a seeded random sample if the split is large.

        Args:
            target: The type of the labels.
            records: The training records.
            labels: The encoded label of each record.

        Returns:
            The baseline. None if `target` has no named labels or more than `MAX_LABEL_COUNT`, or if the sample has
            no text or only one distinct label.
        """
        scorer = get_scorer(target)
        if not 0 < len(scorer.label_names) <= MAX_LABEL_COUNT:
            return None
        character_budget = min(MAX_TRAINING_CHARACTERS, MAX_CHARACTER_LABEL_PRODUCT // len(scorer.label_names))
        indices = _sample_rows(records, character_budget)
        sample_labels = scorer.to_label_array([labels[index] for index in indices]).astype(int)  # type: ignore[arg-type]
        texts = [text for index in indices for text in _get_texts(records[index])]
        if (sample_labels == sample_labels[0]).all() or not any(map(str.strip, texts)):
            return None

        from sklearn.feature_extraction.text import TfidfVectorizer  # the import takes about a second
        from sklearn.multiclass import OneVsRestClassifier
        from sklearn.svm import LinearSVC

        vectorizer = TfidfVectorizer(
            token_pattern=_TOKEN_PATTERN, ngram_range=(1, 2), sublinear_tf=True, max_features=MAX_FEATURE_COUNT
        )
        features = _combine_roles(vectorizer.fit_transform(texts), len(indices))
        classifier = LinearSVC(dual=True, tol=SOLVER_TOLERANCE, max_iter=MAX_ITERATIONS, random_state=0)
        if sample_labels.ndim == 2:
            classifier = OneVsRestClassifier(classifier)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # constant labels, or `MAX_ITERATIONS`
            classifier.fit(features, sample_labels)
        return cls(target, vectorizer, classifier, len(indices))

    def predict_rows(self, records: Sequence[Record], labels: EncodedLabels) -> EvalPrediction:
        """Predict `records`, which have the encoded `labels`."""
        vectors = self.vectorizer.transform(text for record in records for text in _get_texts(record))
        predictions = self.classifier.predict(_combine_roles(vectors, len(records)))
        label_array = get_scorer(self.target).to_label_array(labels)
        predictions = predictions.astype(label_array.dtype).reshape(label_array.shape)
        return EvalPrediction(self.target, label_array, predictions)


def _get_texts(record: Record) -> list[str]:
    return [str(text)[:MAX_TEXT_LENGTH] for text in record.inputs.values()]


def _sample_rows(records: Sequence[Record], character_budget: int) -> list[int]:
    """Return the indices of random rows, until their texts have `character_budget` characters."""
    indices = []
    for index in np.random.default_rng(0).permutation(len(records)):
        indices.append(int(index))
        character_budget -= sum(len(text) for text in _get_texts(records[int(index)]))
        if character_budget <= 0:
            break
    return indices


def _combine_roles(vectors: Any, row_count: int) -> Any:
    """Concatenate the consecutive `vectors` of each row's texts. A pair also gets its cosine similarity."""
    from scipy import sparse

    role_count = vectors.shape[0] // row_count
    blocks = [vectors[role_index::role_count] for role_index in range(role_count)]
    if role_count == 2:
        blocks.append(sparse.csr_matrix(blocks[0].multiply(blocks[1]).sum(axis=1).reshape(-1, 1)))
    return sparse.hstack(blocks, format="csr")
