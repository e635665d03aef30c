"""Unedited proposals for exports whose label or text column resembles another column, or has an unusual notation."""

import json

import pytest

import finetune
from finetune import UserError
from tests.support.tables import (
    CLASS_NAMES,
    make_sentence,
    read_recipe_examples,
    write_csv,
    write_file,
    write_json_lines,
)

EXAMPLES = [(make_sentence(index), CLASS_NAMES[index % 3]) for index in range(30)]
LABEL_SETS = [["billing"], ["delivery"], ["repair"], ["billing", "delivery"], ["delivery", "repair"]]
MULTI_LABEL_EXAMPLES = [(make_sentence(index), LABEL_SETS[index % 5]) for index in range(30)]
OBJECTS = [{"text": text, "intent": label} for text, label in EXAMPLES]


def read_proposed_examples(path, **options):
    examples, _ = read_recipe_examples(finetune.init(path, path.parent / "recipe.yaml", **options))
    return examples


@pytest.mark.parametrize(
    "content",
    [
        EXAMPLES,
        [("text", "label"), *EXAMPLES],
        [(text, {"cats": {name: name == label for name in CLASS_NAMES}}) for text, label in EXAMPLES],
        {"nlu_data": {"common_examples": OBJECTS, "regex_features": []}},
        {"intents": [{"name": name} for name in CLASS_NAMES], "utterances": OBJECTS},
        [{"tag": name, "patterns": [text for text, label in EXAMPLES if label == name]} for name in CLASS_NAMES],
        [{"tokens": text.split(), "label": label} for text, label in EXAMPLES],
        [{"text": text, "inputs": {"text": text}, "label": label} for text, label in EXAMPLES],
        [
            {
                "fields": {"text": text},
                "responses": {"label": [{"value": label}]},
                "suggestions": {"label": {"value": CLASS_NAMES[index % 2]}},
            }
            for index, (text, label) in enumerate(EXAMPLES)
        ],
        [
            {
                "textContent": text,
                "classificationAnnotation": {"displayName": label},
                "use": ["train", "dev"][index % 2],
            }
            for index, (text, label) in enumerate(EXAMPLES)
        ],
    ],
    ids=["pairs", "header", "spacy", "rasa", "luis", "intents", "tokens", "copied text", "argilla", "vertex"],
)
def test_json_export_gives_same_examples(tmp_path, content):
    assert read_proposed_examples(write_file(tmp_path / "a.json", json.dumps(content))) == sorted(EXAMPLES)


@pytest.mark.parametrize(
    "header, format_labels",
    [
        *((["tags"], lambda labels, separator=separator: [separator.join(labels)]) for separator in " /+&\n"),
        (["tags"], lambda labels: ["".join(f"<{label}>" for label in labels)]),
        (["tags"], lambda labels: [f"c({json.dumps(labels)[1:-1]})" if labels[1:] else labels[0]]),
        (["genres"], lambda labels: [[{"id": len(label), "name": label} for label in labels]]),
        (CLASS_NAMES, lambda labels: ["Y" if name in labels else "N" for name in CLASS_NAMES]),
        (CLASS_NAMES, lambda labels: ["x" if name in labels else "" for name in CLASS_NAMES]),
    ],
)
def test_multi_label_notation_gives_same_examples(tmp_path, header, format_labels):
    rows = [["text", *header], *([text, *format_labels(labels)] for text, labels in MULTI_LABEL_EXAMPLES)]
    expected = sorted((text, json.dumps(labels)) for text, labels in MULTI_LABEL_EXAMPLES)
    assert read_proposed_examples(write_csv(tmp_path / "a.csv", rows)) == expected


@pytest.mark.parametrize("names", [["home", "office", "home office"], ["good", "very good", "bad", "very bad"]])
def test_class_names_with_spaces_are_not_split(tmp_path, names):
    examples = [(make_sentence(index), names[index % len(names)]) for index in range(30)]
    assert read_proposed_examples(write_csv(tmp_path / "a.csv", [("text", "label"), *examples])) == sorted(examples)


def test_numbered_label_columns_are_offered_together(tmp_path):
    rows = [["text", "tag1", "tag2"], *([text, *labels, ""][:3] for text, labels in MULTI_LABEL_EXAMPLES)]
    path = write_csv(tmp_path / "a.csv", rows)
    with pytest.raises(UserError, match="--label tag1 --label tag2"):
        read_proposed_examples(path)
    expected = sorted((text, json.dumps(labels)) for text, labels in MULTI_LABEL_EXAMPLES)
    assert read_proposed_examples(path, label=["tag1", "tag2"]) == expected


@pytest.mark.parametrize(
    "name, kept_values, skipped_value",
    [("split", ["train", "dev"], "test"), ("AssignmentStatus", ["Approved", ""], "Rejected")],
)
def test_test_rows_and_rejected_rows_are_filtered(tmp_path, name, kept_values, skipped_value):
    rows = [(*example, kept_values[index % 2]) for index, example in enumerate(EXAMPLES)]
    path = write_csv(
        tmp_path / "a.csv", [("text", "label", name), *rows, ("Not for training", "repair", skipped_value)]
    )
    assert read_proposed_examples(path) == sorted(EXAMPLES)


@pytest.mark.parametrize(
    "make_answers",
    [
        lambda choices, index: {"answers": choices, "label": "ABC"[index]},
        lambda choices, index: {
            "targets": {"choices": choices, "labels": [int(number == index) for number in range(3)]}
        },
        lambda choices, index: {
            "answers": [{"text": text, "correct": number == index} for number, text in enumerate(choices)]
        },
    ],
    ids=["list under another name", "one-hot labels", "flag on each choice"],
)
def test_choice_lists_are_inferred_from_labels(tmp_path, make_answers):
    questions = [
        (make_sentence(number), [f"{noun} {number}" for noun in ("hill", "wall", "mill")], number % 3)
        for number in range(30)
    ]
    rows = [
        {"question": text, "formatted": f"{text} {' '.join(choices)}", **make_answers(choices, index)}
        for text, choices, index in questions
    ]
    expected = sorted((text, choices, "ABC"[index]) for text, choices, index in questions)
    assert read_proposed_examples(write_json_lines(tmp_path / "a.jsonl", rows)) == expected


def test_token_tags_are_not_proposed_as_row_labels(tmp_path):
    token_lists = [f"{text} {'again ' * (index % 2)}".split() for index, (text, _) in enumerate(EXAMPLES)]
    rows = [{"tokens": tokens, "ner_tags": [len(token) % 3 for token in tokens]} for tokens in token_lists]
    with pytest.raises(UserError, match="Cannot infer which column contains the labels"):
        read_proposed_examples(write_json_lines(tmp_path / "a.jsonl", rows))


def test_letter_grades_are_not_preferred_without_choice_columns(tmp_path):
    rows = [(*example, "ABC"[index // 10], index, 1) for index, example in enumerate(EXAMPLES)]
    with pytest.raises(UserError, match="--label team\n  --label grade"):
        read_proposed_examples(write_csv(tmp_path / "a.csv", [("text", "team", "grade", "id", "version"), *rows]))


def test_directory_of_split_files_does_not_train_on_test_file(tmp_path):
    directory = tmp_path / "archive"
    write_csv(directory / "data" / "train.csv", [("text", "label"), *EXAMPLES[:20]])
    write_csv(directory / "data" / "test.csv", [("text", "label"), *EXAMPLES[20:]])
    recipe = finetune.init(directory, tmp_path / "recipe.yaml").read_text()
    assert "train: archive/data/train.csv" in recipe and "test: archive/data/test.csv" in recipe


def test_tables_in_class_directories_can_be_labeled_by_directory(tmp_path):
    for index, (text, label) in enumerate(EXAMPLES):
        write_file(tmp_path / "data" / label / f"{index}.json", json.dumps({"text": text, "site": "ab"[index % 2]}))
    with pytest.raises(UserError, match="--layout class_directories"):
        read_proposed_examples(tmp_path / "data")
    assert read_proposed_examples(tmp_path / "data", layout="class_directories") == sorted(EXAMPLES)
