import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

import finetune
from tests.support import tiny


@pytest.fixture
def classifier(model_directory):
    return finetune.Classifier(str(model_directory("gpt2")), epochs=5, batch_size=8, lr=0.005)


def test_cross_val_score_accepts_classifier(classifier):
    dataframe = pd.DataFrame(tiny.make_rows("classification", 120))
    assert cross_val_score(classifier, dataframe.text, dataframe.label, cv=2, scoring="roc_auc").min() > 0.9


def test_pickled_pair_classifier_preserves_order_of_twelve_classes(classifier):
    words = [*tiny.NEUTRAL_WORDS, "good", "bad"]
    X = [(f"{word} {index}", word) for index in range(10) for word in words]
    y = np.tile(np.arange(12) * -1.0, 10)
    with pytest.raises(NotFittedError):
        classifier.predict(["a"])
    rng_state = torch.get_rng_state()
    classifier.set_params(task="entailment", epochs=12).fit(X, y)
    restored_classifier = pickle.loads(pickle.dumps(classifier))
    assert torch.equal(rng_state, torch.get_rng_state())
    assert restored_classifier.score(X, y) > 0.9
    assert restored_classifier.predict_proba(X).sum(1) == pytest.approx(1)
    with pytest.raises(finetune.UserError, match="'premise', 'hypothesis'"):
        restored_classifier.predict(["one text"])


def test_random_state_follows_scikit_learn(classifier):
    dataframe = pd.DataFrame(tiny.make_rows("classification", 30))

    def fit_and_get_seed(random_state):
        classifier.set_params(random_state=random_state, overrides=["train.max_steps=1"])
        return classifier.fit(dataframe.text, dataframe.label).run_.recipe.train.seed

    assert fit_and_get_seed(np.int64(7)) == 7
    assert fit_and_get_seed(np.random.RandomState(1)) == np.random.RandomState(1).randint(2**31 - 1)
    assert fit_and_get_seed(None) != fit_and_get_seed(None)
    assert classifier.random_state is None
