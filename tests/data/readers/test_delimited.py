import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import UserError
from finetune.data.labeled.records import RecordReader
from finetune.recipe import DataConfig
from finetune.transforms import Classification
from tests.support.tables import CLASS_NAMES, read_examples, read_records, write_csv, write_file

EXPECTED_EXAMPLES = [("NA", "007"), ("a, b", "null")]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\nNA,007\n"a, b",null\n',
        '\ufefftext,label\r\nNA,007\r\n"a, b",null',
        'text,label\rNA,007\r"a, b",null\r',
        "text;label\nNA;007\na, b;null\n",
        "text\tlabel\nNA\t007\na, b\tnull\n",
        '"text"\t"label"\n"NA"\t"007"\n"a, b"\t"null"\n',
        ' Text , LABEL\nNA , 007\n "a, b", null\n',
        'text,label\n\nNA,007\n,\n"a, b",null\n\n',
        'text,label,,\nNA,007,,\n"a, b",null,\n',
        ',text,label\n0,NA,007\n1,"a, b",null\n',
        'Export, March; "text\n\ntext,label\nNA,007\n"a, b",null\n',
        "sep=;\ntext;label\nNA;007\na, b;null\n",
        'id,"Agent\nname",text,label\n1,Ann,NA,007\n2,Bob,"a, b",null\n',
        '"Export\nof March"\n\n"Agent\nname";text;label\nAnn;NA;007\nBob;a, b;null\n',
    ],
)
def test_dialects_give_same_examples(tmp_path, content):
    assert read_examples(write_file(tmp_path / "rows.csv", content)) == EXPECTED_EXAMPLES


@pytest.mark.parametrize(
    "content, expected",
    [
        ('text\tlabel\n"one\ta\ntwo"\tb\n', [('"one', "a"), ('two"', "b")]),
        ('text\tlabel\n"one\ta\t\ntwo"\tb\n', [('"one', "a"), ('two"', "b")]),
        ('text\tlabel\n"No," he said\ta\n', [('"No," he said', "a")]),
    ],
)
def test_quotes_in_glue_file_are_text(tmp_path, content, expected):
    assert read_examples(write_file(tmp_path / "rows.tsv", content)) == expected


@given(
    texts=st.lists(st.text("ab ,;|\t\n\"'é", min_size=1).map(lambda text: f"x{text}y"), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    other_name=st.sampled_from(["id", "agent\nname", "a\n\nb"]),
)
def test_csv_writer_output_round_trips(tmp_path_factory, texts, delimiter, quoting, other_name):
    examples = [(text, str(index)) for index, text in enumerate(texts)]
    rows = [(other_name, "text", "label"), *((f"row{label}", text, label) for text, label in examples)]
    path = write_csv(tmp_path_factory.mktemp("table") / "rows.csv", rows, delimiter=delimiter, quoting=quoting)
    assert read_examples(path) == examples


@pytest.mark.parametrize(
    "content, message",
    [
        ("text,label\nok,1\nwell, no,0\n", "line 3: 3 values"),
        ("text,label\nok\n", "line 2: 1 values"),
        ('text,label\n"open,1\nnext,0\n', "line 2.*quote"),
        ("text,label,text\na,1,b\n", "two columns named 'text'"),
        ("Text,Text,label\na,b,1\n", "two columns named 'text'"),
        ("txet,label\na,1\n", "no column 'text'.*Did you mean 'txet'"),
        ("text,label\na,1\ntext,label\n", "line 3: the header is repeated"),
        ("label,text,\n1,good, but it broke,\n", "line 2: 4 values"),
        ("awful,no\ntext,label\nugly,no\n", "line 1 looks like a row"),
        ('id,"Agent\nname",text,label\n1,Ann,ok\n', "line 3: 3 values"),
        ("text,label,\na,bug,\nb,bug,\nit broke, twice,bug\n", "line 4: the values are shifted"),
    ],
)
def test_malformed_file_error_has_line_and_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_examples(write_file(tmp_path / "a.csv", content))


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("a.txt", 'text\n"one\ntwo"\nthree\n', ["one\ntwo", "three"]),
        ("a.tsv", "text\nHello, world\n", ["Hello, world"]),
        ("a.csv", 'text\n"call, text, or mail"\n""\nb\n', ["call, text, or mail", "", "b"]),
        ("a.csv", 'text\nfirst\n"x\nlabel,text\ny"\n', ["first", "x\nlabel,text\ny"]),
    ],
)
def test_single_column_file_is_not_split_at_delimiters(tmp_path, name, content, expected):
    records = read_records(write_file(tmp_path / name, content), with_labels=False)
    assert [record.inputs["text"] for record in records] == expected


@pytest.mark.parametrize("content", ["7\tgood\tyes\n8\tbad\tno\n", "label\ttext\nyes\tgood\nno\tbad\n"])
def test_data_header_applies_only_to_file_without_header(tmp_path, content):
    path = write_file(tmp_path / "a.tsv", content)
    assert read_examples(path, header=["id", "text", "label"]) == [("good", "yes"), ("bad", "no")]


@pytest.mark.parametrize("line_format", ["{text},{label}", "{label},{text}", "{index},{text},{label}"])
@pytest.mark.parametrize("last_index", [3, 9])
def test_unescaped_quotes_that_merge_rows_are_rejected(tmp_path, line_format, last_index):
    texts = [f"ticket {index}" for index in range(20)]
    texts[2], texts[last_index] = '"Best app ever', 'the screen is 5"'
    lines = [
        line_format.format(index=index, text=text, label=CLASS_NAMES[index % 3]) for index, text in enumerate(texts)
    ]
    header = line_format.format(index="id", text="text", label="label")
    path = write_file(tmp_path / "a.csv", "\n".join([header, *lines]))
    with pytest.raises(UserError, match=f"line 4: a double quote joins {last_index - 1} lines"):
        read_examples(path)
    assert [text for text, _ in read_examples(path, quoting="none")] == texts
    assert len(read_examples(path, quoting="csv")) == 20 - (last_index - 2)


def test_multiline_text_with_commas_is_not_reported(tmp_path, caplog):
    examples = [(f"Hello, team\nticket {index}", CLASS_NAMES[index % 2]) for index in range(2)]
    examples += [(f"ticket {index}", CLASS_NAMES[index % 2]) for index in range(6)]
    assert read_examples(write_csv(tmp_path / "a.csv", [("text", "label"), *examples])) == examples
    assert not caplog.text


def test_merged_lines_in_single_column_file_log_warning(tmp_path, caplog):
    read_records(write_file(tmp_path / "a.csv", 'text\n"Best app\nslow\nit is 5"\nlast\n'), with_labels=False)
    assert "line 2: quotes join several lines" in caplog.text


def test_text_in_unnamed_columns_is_counted_and_can_be_joined(tmp_path, caplog):
    path = write_file(tmp_path / "a.csv", "label,text,,\nbug,it broke, twice, today\nbill,too high,,\n")
    assert len(read_examples(path)) == 2
    assert "1 of 2 rows overflow into unnamed columns after 'text', first at line 2" in caplog.text
    assert "[text, column 3, column 4]" in caplog.text
    examples = read_examples(path, columns={"text": ["text", "column 3", "column 4"]})
    assert examples == [("it broke twice today", "bug"), ("too high", "bill")]


@pytest.mark.parametrize("line_ending", ["\r\n", "\r", "\n"])
def test_line_endings_are_translated_in_inputs_and_kept_in_rows(tmp_path, line_ending):
    path = write_csv(tmp_path / "a.csv", [("text", "note"), (f"a{line_ending}b", f"c{line_ending}d"), ("e", "f")])
    reader = RecordReader(DataConfig(), Classification)
    (row, record), _ = reader.iter_rows_and_records(reader.read_table(path, labeled=False))
    assert row == {"text": f"a{line_ending}b", "note": f"c{line_ending}d"}
    assert record.inputs == {"text": "a\nb"}
