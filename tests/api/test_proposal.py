import io
import shlex
import sys

import pytest

import finetune
from finetune import UserError
from finetune.recipe import load_recipe
from tests.support.tables import CLASS_NAMES, make_sentence, read_recipe_examples, write_csv, write_json_lines

ROW_COUNT = 40


def write_table(path, header, make_row, title_rows=(), delimiter=","):
    header_rows = [header] if header else []
    return write_csv(path, [*title_rows, *header_rows, *map(make_row, range(ROW_COUNT))], delimiter=delimiter)


def propose_recipe(path, **options):
    return load_recipe(finetune.init(path, path.with_suffix(".yaml"), **options))


@pytest.mark.parametrize(
    "header, make_row, task, columns",
    [
        (
            ["Ticket ID", "Opened", "What happened", "Team"],
            lambda index: [index, f"2024-01-0{index % 3 + 1}", make_sentence(index), CLASS_NAMES[index % 3]],
            "classification",
            {"text": ["What happened"], "label": ["Team"]},
        ),
        (
            ["label", "text", "reply"],
            lambda index: [index % 2, make_sentence(index), 3 * make_sentence(index)],
            "classification",
            {"text": ["text"], "label": ["label"]},
        ),
        (
            ["s", "h", "y"],
            lambda index: [make_sentence(index), make_sentence(index + 1), ["entailment", "neutral"][index % 2]],
            "entailment",
            {"premise": ["s"], "hypothesis": ["h"], "label": ["y"]},
        ),
        (
            ["question1", "question2", "sim"],
            lambda index: [make_sentence(index), make_sentence(index + 1), index / 8],
            "similarity",
            {"text_a": ["question1"], "text_b": ["question2"], "label": ["sim"]},
        ),
        (
            ["question", "A", "B", "answer"],
            lambda index: [make_sentence(index), "yes", "no", "AB"[index % 2]],
            "multiple_choice",
            {"question": ["question"], "choices": ["A", "B"], "label": ["answer"]},
        ),
        (
            ["no: # yes", "true"],
            lambda index: [make_sentence(index), CLASS_NAMES[index % 2]],
            "classification",
            {"text": ["no: # yes"], "label": ["true"]},
        ),
        (
            ["question", "answer", "passage"],
            lambda index: [make_sentence(index), index % 2 == 0, 5 * make_sentence(index + 1)],
            "entailment",
            {"premise": ["passage"], "hypothesis": ["question"], "label": ["answer"]},
        ),
        (
            ["address1", "address2", "message", "team"],
            lambda index: [f"{index} Mill Road", f"Flat {index}", make_sentence(index), CLASS_NAMES[index % 3]],
            "classification",
            {"text": ["message"], "label": ["team"]},
        ),
        (
            ["shop_sentiment", "shop_sentiment_confidence", "text", "time_zone"],
            lambda index: [CLASS_NAMES[index % 3], index / 50, make_sentence(index), ["East", "West"][index % 2]],
            "classification",
            {"text": ["text"], "label": ["shop_sentiment"]},
        ),
        (
            ["Class Index", "Class name", "Title", "Description"],
            lambda index: [index % 3, CLASS_NAMES[index % 3], f"Order {index}", make_sentence(index)],
            "classification",
            {"text": ["Title", "Description"], "label": ["Class name"]},
        ),
        (
            ["question", "distractor1", "correct_answer", "distractor2"],
            lambda index: [make_sentence(index), f"hill {index}", f"wall {index}", f"mill {index}"],
            "multiple_choice",
            {
                "question": ["question"],
                "choices": ["distractor1", "distractor2", "correct_answer"],
                "label": ["correct_answer"],
            },
        ),
    ],
)
@pytest.mark.parametrize(
    "dialect", [{}, {"delimiter": ";", "title_rows": [["Export, March"], []]}], ids=["plain", "title"]
)
def test_task_and_columns_are_inferred(tmp_path, caplog, header, make_row, task, columns, dialect):
    recipe = propose_recipe(write_table(tmp_path / "rows.csv", header, make_row, **dialect))
    assert (recipe.task, recipe.data.columns) == (task, columns)
    assert len(read_recipe_examples(tmp_path / "rows.yaml")[0]) == ROW_COUNT
    assert "Before training" not in caplog.text
    assert "sadly" not in (tmp_path / "rows.yaml").read_text()


@pytest.mark.parametrize(
    "header, make_row, alternative_count",
    [
        (
            ["text", "topic", "sentiment"],
            lambda index: [make_sentence(index), CLASS_NAMES[index % 3], "pn"[index % 2]],
            2,
        ),
        (
            ["Was ist's", "Antwort", "label"],
            lambda index: [make_sentence(index), make_sentence(index + 1), index % 2],
            5,
        ),
        (None, lambda index: [make_sentence(index), f"x{index % 5}", index % 2], 2),
        (None, lambda index: [make_sentence(index), f"hill {index}", f"wall {index}", f"mill {index}", index % 3], 2),
        (["Betreff", "ham"], lambda index: [make_sentence(index), ["ham", "eggs"][index % 2]], 2),
    ],
)
def test_ambiguous_file_lists_valid_flags(run_cli, tmp_path, header, make_row, alternative_count):
    path = write_table(tmp_path / "a.csv", header, make_row)
    message = run_cli("init", path, "--out", tmp_path / "a.yaml", exit_code=2).err
    assert not (tmp_path / "a.yaml").exists()
    alternatives = [shlex.split(line) for line in message.splitlines() if line.startswith("  --")]
    assert len(alternatives) == alternative_count
    interpretations = set()
    for index, flags in enumerate(alternatives):
        run_cli("init", path, "--out", tmp_path / f"{index}.yaml", *flags)
        examples, _ = read_recipe_examples(tmp_path / f"{index}.yaml")
        interpretations.add((load_recipe(tmp_path / f"{index}.yaml").task, str(examples)))
    assert len(interpretations) == alternative_count


def test_ambiguous_file_prompts_on_terminal(run_cli, tmp_path, monkeypatch):
    path = write_table(
        tmp_path / "a.csv", ["text", "topic", "rating"], lambda index: [make_sentence(index), index % 3, index % 2]
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("7\n2\n"))
    for stream in (sys.stdin, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True, raising=False)
    assert "--label rating" in run_cli("init", path, "--out", tmp_path / "a.yaml").err
    assert load_recipe(tmp_path / "a.yaml").data.columns["label"] == ["rating"]


def test_disagreeing_annotators_are_not_merged(tmp_path):
    def make_task(index):
        labels = [CLASS_NAMES[index % 3], CLASS_NAMES[index % 2]]
        annotations = [{"result": [{"value": {"choices": [label]}}]} for label in labels]
        return {"data": {"text": make_sentence(index)}, "annotations": annotations}

    path = write_json_lines(tmp_path / "a.jsonl", map(make_task, range(ROW_COUNT)))
    with pytest.raises(UserError, match=r"--label 'annotations\[-1\]\.result\.value\.choices'"):
        propose_recipe(path)
    propose_recipe(path, label="annotations[-1].result.value.choices")
    assert read_recipe_examples(tmp_path / "a.yaml")[1].names == CLASS_NAMES[:2]


def test_summary_lists_used_and_omitted_columns(run_cli, tmp_path, caplog):
    header = ["id", "text", "reply", "label"]
    path = write_table(
        tmp_path / "a.csv", header, lambda index: [index, make_sentence(index), make_sentence(index + 1), index % 2]
    )
    output = run_cli("init", path, "--out", tmp_path / "a.yaml")
    assert f"text: 'text' = '{make_sentence(0)}'" in output.out
    assert "not read: 'id', 'reply'" in output.out
    assert "does not read the text in 'reply'" in output.err + caplog.text


def test_headerless_multi_label_file_uses_only_labeled_siblings(tmp_path):
    labels = ["2", "27", "2,27,3", "3"]
    for name in ("train", "dev"):
        write_table(
            tmp_path / f"{name}.tsv",
            None,
            lambda index: [make_sentence(index), labels[index % 4], f"k{index}"],
            delimiter="\t",
        )
    write_table(tmp_path / "test.tsv", ["text"], lambda index: [make_sentence(index)])
    recipe = propose_recipe(tmp_path / "train.tsv")
    data = recipe.data
    assert recipe.train.tune_thresholds
    assert (data.header, data.target) == (["text", "label", "column 3"], "multi_label")
    assert (data.validation, data.test) == (tmp_path / "dev.tsv", None)


def test_flag_columns_select_multi_label_and_long_texts_select_windows(tmp_path):
    path = write_table(
        tmp_path / "a.csv", ["text", *CLASS_NAMES], lambda index: [200 * make_sentence(index), *f"{index % 8:03b}"]
    )
    data = propose_recipe(path).data
    assert (data.columns["label"], data.target, data.truncation) == (CLASS_NAMES, "multi_label", "windows")


def test_label_option_selects_column_and_existing_output_is_not_overwritten(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table(
        tmp_path / "tickets.csv", ["a b", "c d", "e f"], lambda index: [make_sentence(index), f"x{index}", f"y{index}"]
    )
    assert "--label" in run_cli("init", "tickets.csv", exit_code=2).err
    assert "finetune train tickets.yaml" in run_cli("init", "tickets.csv", "--label", "E_F").out
    assert "never overwritten" in run_cli("init", "tickets.csv", "--label", "c d", exit_code=2).err
    with pytest.raises(UserError, match="no column 'ef'"):
        finetune.init("tickets.csv", "other.yaml", label="ef")


@pytest.mark.parametrize(
    "header, other_cells",
    [(["tweet", "spam"], []), (["message", "email", "kind"], ["email"]), (["message", "2024", "kind"], [7])],
    ids=str,
)
@pytest.mark.parametrize("blank_rows", [[], [[]]], ids=["plain", "blank row"])
def test_header_name_that_is_also_value_stays_header(tmp_path, header, other_cells, blank_rows):
    def make_row(index):
        return [make_sentence(index), *other_cells, ["spam", "ham"][index % 2]]

    data = propose_recipe(write_table(tmp_path / "a.csv", None, make_row, [header, *blank_rows])).data
    assert (data.header, data.columns["label"]) == (None, header[-1:])


def test_short_first_row_is_not_header(tmp_path):
    path = write_table(
        tmp_path / "a.csv", ["ham", "Ok then"], lambda index: [["spam", "ham"][index % 2], make_sentence(index)]
    )
    assert propose_recipe(path).data.header == ["label", "text"]


def test_group_header_is_skipped(tmp_path):
    header, title = ["id", "team", "details", "date"], ["Ticket", "", "Content", ""]
    path = write_table(
        tmp_path / "a.csv", header, lambda index: [index, index % 2, make_sentence(index), "2024-01-01"], [title]
    )
    assert propose_recipe(path).data.columns == {"text": ["details"], "label": ["team"]}


def test_unquoted_commas_do_not_cause_header_to_be_skipped(tmp_path):
    (tmp_path / "a.csv").write_text(
        "text,label\n" + "".join(f"{make_sentence(index)},{index % 2}\n" for index in range(9))
    )
    with pytest.raises(UserError, match="line 2: 3 values under a header of 2 columns"):
        propose_recipe(tmp_path / "a.csv")


def test_headerless_columns_are_selected_by_number(tmp_path):
    path = write_table(tmp_path / "a.csv", None, lambda index: [make_sentence(index), index % 3, index % 2])
    assert propose_recipe(path, text="1", label="2").data.header == ["text", "label", "column 3"]


def test_unusable_siblings_are_omitted_with_reason(tmp_path, caplog):
    for name, labels in [("train", [[0], [1]]), ("dev", [[0], [1, 1]]), ("test", [[-1], [-1]])]:
        rows = [[make_sentence(index), *labels[index % 2]] for index in range(ROW_COUNT)]
        write_csv(tmp_path / f"{name}.csv", [["text", "label"], *rows])
    data = propose_recipe(tmp_path / "train.csv").data
    assert (data.validation, data.test) == (None, None)
    assert "dev.csv, line 3" in caplog.text
    assert "no labeled rows" in caplog.text
