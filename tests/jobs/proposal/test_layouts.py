"""One table, written in each tool's layout, gives the same examples through an unedited proposal."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import finetune
from tests.support.tables import CLASS_NAMES, read_recipe_examples, write_csv, write_file, write_json_lines

WORDS = st.lists(st.sampled_from(["late", "parcel,", '"new"', "café;", "it's", "#7", "a|b"]), min_size=2, max_size=6)
TEXT_LISTS = st.lists(WORDS, min_size=21, max_size=24).map(
    lambda word_lists: [f"My order {index} {' '.join(words)}." for index, words in enumerate(word_lists)]
)
LABEL_SETS = [[0], [1], [2], [0, 1], [2, 0], [1, 2]]


def make_json_lines_writer(make_row):
    return lambda directory, rows: write_json_lines(directory / "a.jsonl", [make_row(*row) for row in rows])


def make_csv_writer(header, make_row):
    return lambda directory, rows: write_csv(directory / "a.csv", [header, *(make_row(*row) for row in rows)])


def make_line_writer(make_line):
    return lambda directory, rows: write_file(directory / "a.train", "\n".join(make_line(*row) for row in rows))


def write_label_studio(directory, rows):
    def make_annotation(labels):
        result = {"from_name": "topic", "type": "choices", "value": {"choices": labels}}
        return {"result": [result], "was_cancelled": False, "lead_time": len(labels) / 3}

    tasks = [{"annotations": [make_annotation(labels)], "data": {"text": text}} for text, labels in rows]
    unannotated_task = {"annotations": [], "data": {"text": "not labeled yet"}}
    return write_file(directory / "a.json", json.dumps([unannotated_task, *tasks]))


def write_prodigy(directory, rows):
    options = [{"id": name, "text": name} for name in CLASS_NAMES]
    tasks = [{"text": text, "options": options, "accept": labels, "answer": "accept"} for text, labels in rows]
    return write_json_lines(directory / "a.jsonl", [*tasks, tasks[0] | {"accept": ["other"], "answer": "reject"}])


def write_class_directories(directory, rows):
    for index, (text, (label,)) in enumerate(rows):
        write_file(directory / "data" / label / f"{index}.txt", text)
    return directory / "data"


def make_chat(text, labels):
    turns = [("system", "Name the topic."), ("user", text), ("assistant", *labels)]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


MULTI_LABEL_LAYOUTS = {
    "doccano jsonl": make_json_lines_writer(lambda text, labels: {"text": text, "label": labels}),
    "doccano csv": make_csv_writer(["text", "label"], lambda text, labels: [text, "#".join(labels)]),
    "pandas csv": make_csv_writer(["body", "tags"], lambda text, labels: [text, labels]),
    "spacy": make_json_lines_writer(
        lambda text, labels: {"text": text, "cats": {name: float(name in labels) for name in CLASS_NAMES}}
    ),
    "label studio json": write_label_studio,
    "label studio csv": make_csv_writer(
        ["text", "topic"], lambda text, labels: [text, json.dumps({"choices": labels}) if labels[1:] else labels[0]]
    ),
    "prodigy": write_prodigy,
    "fasttext": make_line_writer(lambda text, labels: "".join(f"__label__{label} " for label in labels) + text),
}
CLASS_LAYOUTS = MULTI_LABEL_LAYOUTS | {
    "chat": make_json_lines_writer(make_chat),
    "sharegpt": make_json_lines_writer(
        lambda text, labels: {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": labels[0]}]}
    ),
    "label and space": make_line_writer(lambda text, labels: f"{labels[0]} {text}"),
    "no header": lambda directory, rows: write_csv(directory / "a.csv", [(*labels, text) for text, labels in rows]),
    "class directories": write_class_directories,
}
CHOICE_LAYOUTS = {
    "commonsenseqa": make_json_lines_writer(
        lambda text, choices, index: {
            "answerKey": "ABC"[index],
            "question": {
                "stem": text,
                "choices": [{"label": "ABC"[choice_index], "text": choices[choice_index]} for choice_index in range(3)],
            },
        }
    ),
    "medqa": make_json_lines_writer(
        lambda text, choices, index: {
            "question": text,
            "options": dict(zip("ABC", choices, strict=True)),
            "answer_idx": "ABC"[index],
        }
    ),
    "answer text": make_json_lines_writer(
        lambda text, choices, index: {"question": text, "possible": choices, "answer": choices[index]}
    ),
    "numbered from 0": make_csv_writer(
        ["question", "choice0", "choice1", "choice2", "label"], lambda text, choices, index: [text, *choices, index]
    ),
    "medmcqa": make_csv_writer(
        ["question", "exp", "cop", "opa", "opb", "opc", "topic_name"],
        lambda text, choices, index: [text, f"It is {choices[index]}", index + 1, *choices, "ab"[len(text) % 2] * 3],
    ),
    "mmlu": lambda directory, rows: write_csv(
        directory / "a.csv", [(text, *choices, "ABC"[index]) for text, choices, index in rows]
    ),
}


def propose_and_read(directory, write_layout, rows):
    return read_recipe_examples(finetune.init(write_layout(directory, rows), directory / "recipe.yaml"))


@pytest.mark.parametrize("layout", CLASS_LAYOUTS)
@settings(max_examples=8)
@given(texts=TEXT_LISTS)
def test_class_layout_round_trips(tmp_path_factory, layout, texts):
    rows = [(text, [CLASS_NAMES[index % 3]]) for index, text in enumerate(texts)]
    examples, target = propose_and_read(tmp_path_factory.mktemp("layout"), CLASS_LAYOUTS[layout], rows)
    assert (target.kind, examples) == ("class", sorted((text, label) for text, (label,) in rows))


@pytest.mark.parametrize("layout", [*MULTI_LABEL_LAYOUTS, "flag columns", "multi-hot"])
@settings(max_examples=8)
@given(texts=TEXT_LISTS)
def test_multi_label_layout_round_trips(tmp_path_factory, layout, texts):
    names = ["0", "1", "2"] if layout == "multi-hot" else CLASS_NAMES

    def encode_labels(labels):
        return [int(name in labels) for name in names]

    writers = MULTI_LABEL_LAYOUTS | {
        "flag columns": make_csv_writer(["comment_text", *names], lambda text, labels: [text, *encode_labels(labels)]),
        "multi-hot": make_json_lines_writer(lambda text, labels: {"text": text, "labels": encode_labels(labels)}),
    }
    rows = [(text, [names[index] for index in LABEL_SETS[row_index % 6]]) for row_index, text in enumerate(texts)]
    examples, target = propose_and_read(tmp_path_factory.mktemp("layout"), writers[layout], rows)
    assert (target.kind, target.names) == ("multi_label", names)
    assert examples == sorted((text, json.dumps(sorted(labels))) for text, labels in rows)


@pytest.mark.parametrize("layout", CHOICE_LAYOUTS)
@settings(max_examples=8)
@given(texts=TEXT_LISTS)
def test_multiple_choice_layout_round_trips(tmp_path_factory, layout, texts):
    rows = [
        (text, [f"{noun} {index}" for noun in ("hill", "wall", "mill")], index % 3) for index, text in enumerate(texts)
    ]
    examples, target = propose_and_read(tmp_path_factory.mktemp("layout"), CHOICE_LAYOUTS[layout], rows)
    answer_names = {"letter": "ABC", "from_0": "012", "from_1": "123"}.get(target.answers)
    assert examples == sorted((text, choices, (answer_names or choices)[index]) for text, choices, index in rows)
