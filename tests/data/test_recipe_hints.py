"""Each data error that suggests a recipe key is resolved by setting that key."""

import json
import re

import pytest

from finetune import UserError
from tests.support.tables import read_recipe_examples, write_file

ROW_COUNT = 30


def format_csv(header, *line_formats):
    lines = (line_formats[index % len(line_formats)].format(index) for index in range(ROW_COUNT))
    return "\n".join([header, *lines] if header else lines)


def format_json_lines(*rows):
    return "\n".join(json.dumps(rows[index % len(rows)]).replace("{0}", str(index)) for index in range(ROW_COUNT))


def format_labels(*labels):
    return format_json_lines(*({"text": "t {0}", "label": label} for label in labels))


QUESTION = {"question": "q {0}", "choices": ["x", "y", "z"]}
UNESCAPED_QUOTES_CSV = format_csv("text,label", "t {0},a", "u {0},b", '"v {0},a', 'w {0}",b', "x {0},a")
PRODIGY_ROWS = format_json_lines(
    *(
        {"text": "t {0}", "label": label, "answer": answer}
        for label, answer in [("a", "accept"), ("b", "accept"), ("a", "reject")]
    )
)
# content, initial overrides, the hint in the message, the override to apply (None: the hint), example count
CASES = [
    (format_labels(["a"], ["a", "b"]), [], "data.target=multi_label", None, 30),
    (format_labels("[0, 10]", "[11, 20]"), [], "data.label_format=verbatim", None, 30),
    *(
        (format_labels("1", "5", "1,5"), [], "data.target to multi_label, class or score", f"data.target={target}", 30)
        for target in ("multi_label", "class", "score")
    ),
    (format_labels("a", "b", "a#b"), [], "data.target to multi_label", "data.target=multi_label", 30),
    (format_labels("a#b", "c#d"), ["data.target=multi_label"], "to '#' to split", "data.label_separators='#'", 30),
    (format_labels("a#b", "c#d"), ["data.target=multi_label"], "to ',' to read", "data.label_separators=','", 30),
    (format_labels([1, 0, 0], [1]), ["data.target=multi_label"], "data.label_format=names", None, 30),
    (format_labels("a", "b", "-"), [], "data.no_label=[]", None, 30),
    (format_labels("a", "b", "-"), [], "data.no_label=['-']", None, 20),
    (format_labels(0, 1, 2, 2, -1), [], "data.no_label=[]", None, 30),
    (format_labels(0, 1, 2, 2, -1), [], "data.no_label=['-1']", None, 24),
    (format_labels("a", "b", "#N/A"), [], "data.no_label=['#N/A']", None, 20),
    (format_labels("Spam", "ham", "spam"), [], "{'spam': 'Spam'}", "data.label_names={'spam': 'Spam'}", 30),
    (format_labels(1.5, 2.5, "n/a"), [], "data.target to class", "data.target=class", 30),
    (format_labels(*range(14), 0.5), [], "data.target to class or score", "data.target=score", 30),
    (format_labels({"a": 0.7}, {"a": 0.2}), [], "'label.a'", "data.columns.label=label.a", 30),
    (format_labels([{"name": "a"}], [{"name": "b"}]), [], "'label.name'", "data.columns.label=label.name", 30),
    (
        format_json_lines(*({"text": {"id": 1, "words": ["t", "{0}"]}, "label": label} for label in "ab")),
        [],
        "'text.words[*]'",
        "data.columns.text=text.words[*]",
        30,
    ),
    (format_labels("[{'name': 'a'}]", "[{'name': 'b'}]"), [], "'label.name'", "data.columns.label=label.name", 30),
    (format_labels({"v1.2": "a"}, {"v1.2": "b"}), [], 'label["v1.2"]', 'data.columns.label=label["v1.2"]', 30),
    (format_labels([[0, 4, "a"]], [[2, 4, "b"]]), [], "'label[0][-1]'", "data.columns.label=label[0][-1]", 30),
    (format_labels([0.9, 0.1], [0.2, 0.8]), ["data.target=multi_label"], "data.label_format=names", None, 30),
    (format_labels([0.9, 0.1], [0.2, 0.8]), [], "'label[0]'", "data.columns.label=label[0]", 30),
    (format_labels("a", "b", "a b", "b a"), [], "data.target to multi_label", "data.target=multi_label", 30),
    (PRODIGY_ROWS, [], "data.filter.answer=accept", None, 20),
    (PRODIGY_ROWS, [], "data.filter.answer=[accept,reject,ignore]", None, 30),
    (
        format_json_lines(QUESTION | {"label": 1}, QUESTION | {"label": 2}),
        ["task=multiple_choice"],
        "data.answers to one of 'from_0', 'from_1'",
        "data.answers=from_1",
        30,
    ),
    (UNESCAPED_QUOTES_CSV, [], "data.quoting to none", "data.quoting=none", 30),
    (UNESCAPED_QUOTES_CSV, [], "or to csv", "data.quoting=csv", 24),
    (format_csv("text,label", "t {0},a", '"u" {0},b'), [], "data.quoting=none", None, 30),
    (format_csv("text\tnote\tlabel", "t {0}\tx\ta", "u {0}\tx\ty\tb"), [], "data.ragged=true", None, 30),
    (format_csv("", "My order {0},a", "My parcel {0},b"), [], "data.header", "data.header=[text,label]", 30),
    (format_csv("txet,label", "t {0},a", "u {0},b"), [], "Did you mean 'txet'", "data.columns.text=txet", 30),
]


@pytest.mark.parametrize("content, overrides, hint, override, example_count", CASES, ids=[case[2] for case in CASES])
def test_applying_hint_resolves_error(tmp_path, content, overrides, hint, override, example_count):
    recipe = {"model": "unused", "task": "classification", "data": {"train": write_file(tmp_path / "a.txt", content)}}
    with pytest.raises(UserError, match=re.escape(hint)):
        read_recipe_examples(recipe, overrides)
    examples, _ = read_recipe_examples(recipe, [*overrides, override or hint])
    assert len(examples) == example_count
