"""The public datasets' original files have their published row counts."""

import pytest

from finetune.transforms import TASKS
from tests.support.tables import read_records

PAIR_TASK = "entailment", {"premise": "sentence1", "hypothesis": "sentence2"}
GOLD_LABEL_PAIR_TASK = "entailment", {**PAIR_TASK[1], "label": "gold_label"}
MRPC_TASK = "similarity", {"text_a": "#1 String", "text_b": "#2 String", "label": "Quality"}
SENTENCE_TASK = "classification", {"text": "sentence"}
STORY_COLUMNS = {"context": "InputSentence4", "choices": ["RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2"]}
RACE_COLUMNS = {"context": "article", "question": "questions", "choices": "options", "label": "answers"}
format_cloze_name = "cloze_test_{0}__spring2016 - cloze_test_ALL_{0}.csv".format

# directory, task, columns, other data keys, and each file's row count (negated if it has no labels)
DATASETS = [
    ("rte", *PAIR_TASK, {}, {"train.tsv": 2490, "dev.tsv": 277, "test.tsv": -3000}),
    ("mrpc", *MRPC_TASK, {}, {"train.tsv": 3668, "dev.tsv": 408, "test.tsv": -1725}),
    ("mrpc", *MRPC_TASK, {}, {"msr_paraphrase_train.txt": 4076, "msr_paraphrase_test.txt": 1725}),
    (
        "stsb",
        "entailment",
        {**PAIR_TASK[1], "label": "score"},
        {},
        {"train.tsv": 5749, "dev.tsv": 1500, "test.tsv": -1379},
    ),
    (
        "cola",
        *SENTENCE_TASK,
        {"header": ["source", "label", "mark", "sentence"]},
        {"train.tsv": 8551, "dev.tsv": 1043, "test.tsv": -1063},
    ),
    ("sst2", *SENTENCE_TASK, {}, {"train.tsv": 67349, "dev.tsv": 872, "test.tsv": -1821}),
    (
        "rocstories",
        "multiple_choice",
        {**STORY_COLUMNS, "label": "AnswerRightEnding"},
        {},
        {format_cloze_name("val"): 1871, format_cloze_name("test"): 1871},
    ),
    (
        "copa",
        "multiple_choice",
        {"context": "premise", "choices": ["choice1", "choice2"]},
        {},
        {"val.jsonl": 100, "train_32.jsonl": 32},
    ),
    (
        "race",
        "multiple_choice",
        RACE_COLUMNS,
        {"explode": ["questions", "options", "answers"]},
        {"dev/middle": 1436, "dev/high": 3451, "train": 1150},
    ),
    (
        "piqa",
        "multiple_choice",
        {"question": "goal", "choices": ["sol1", "sol2"]},
        {"label_file": "{stem}-labels.lst"},
        {"valid.jsonl": 1838, "tests.jsonl": -3084},
    ),
    ("arc_easy", "multiple_choice", {"label": "answerKey"}, {}, {"validation.hub.jsonl": 570}),
    (
        "winogrande",
        "multiple_choice",
        {"context": "sentence", "choices": ["option1", "option2"], "label": "answer"},
        {},
        {"dev.jsonl": 1267, "train_s.jsonl": 640, "train_m.jsonl": 2558, "test.jsonl": -1767},
    ),
    ("hellaswag", "multiple_choice", {"context": "query", "label": "gold"}, {}, {"val_1000.processed.jsonl": 1000}),
    ("lambada", "classification", {}, {}, {"lambada_test.jsonl": -5153}),
    (
        "snli",
        *GOLD_LABEL_PAIR_TASK,
        {"ragged": True},
        {"snli_1.0_dev.jsonl": 10000, "snli_1.0_test.jsonl": 10000, "glue_layout_sample.tsv": 48},
    ),
    ("mnli", *GOLD_LABEL_PAIR_TASK, {}, {"train_sample_a.tsv": 48, "train_sample_b.tsv": 48}),
    (
        "qnli",
        "entailment",
        {"premise": "question", "hypothesis": "sentence"},
        {},
        {"dev.tsv": 5463, "train_sample.tsv": 32},
    ),
    (
        "qqp",
        "similarity",
        {"text_a": "question1", "text_b": "question2", "label": "is_duplicate"},
        {},
        {"train_sample_a.tsv": 32, "train_sample_b.tsv": 32},
    ),
    ("scitail", *GOLD_LABEL_PAIR_TASK, {}, {"dev_answers.jsonl": 1304, "test_answers.jsonl": 2126}),
    ("banking77", "classification", {"label": "category"}, {}, {"train.csv": 10003, "test.csv": 3080}),
    (
        "goemotions",
        "classification",
        {},
        {"header": ["text", "label", "id"], "target": "multi_label"},
        {"train.tsv": 43410, "dev.tsv": 5426, "test.tsv": 5427},
    ),
    ("kornli", *GOLD_LABEL_PAIR_TASK, {}, {"xnli.dev.ko.tsv": 2490, "xnli.test.ko.tsv": 5010}),
    ("hub_layout", *PAIR_TASK, {}, {"rte_validation": 277, "mrpc_validation": 408}),
    ("hub_layout", *SENTENCE_TASK, {}, {"sst2_validation": 872}),
    ("hub_layout", "multiple_choice", {"label": "answerKey"}, {}, {"arc_easy_validation": 570}),
    ("hub_layout", "classification", {"text": "premise"}, {}, {"copa_validation": 100}),
    ("hub_layout", "classification", {"text": "goal"}, {}, {"piqa_validation": 1838}),
    ("hub_layout", "classification", {"text": "sentence", "label": "answer"}, {}, {"winogrande_validation": 1267}),
]


@pytest.mark.parametrize("directory, task, columns, options, files", DATASETS, ids=[entry[0] for entry in DATASETS])
def test_files_have_published_row_counts(public_data, directory, task, columns, options, files):
    for name, row_count in files.items():
        records = read_records(public_data / directory / name, TASKS[task], row_count > 0, columns=columns, **options)
        assert sum(bool(record.label) == (row_count > 0) for record in records) == len(records) == abs(row_count), name


def test_files_have_expected_label_counts(public_data):
    def read_labels(directory, name, **overrides):
        _, task, columns, options, _ = next(entry for entry in DATASETS if entry[0] == directory)
        records = read_records(public_data / directory / name, TASKS[task], columns=columns, **options | overrides)
        return [record.label for record in records]

    assert read_labels("snli", "snli_1.0_dev.jsonl", no_label=["-"]).count("") == 158
    assert read_labels("snli", "glue_layout_sample.tsv").count("neutral") == 16
    assert read_labels("piqa", "valid.jsonl").count("1") == 928
    assert sum("," in label for label in read_labels("goemotions", "train.tsv")) == 7102
    assert set(read_labels("arc_easy", "validation.hub.jsonl")) <= set("ABCDE")
