import datetime
import zipfile

import openpyxl
import pytest

from finetune import UserError
from finetune.data.readers.files import read_file
from finetune.data.readers.table import ReadOptions
from tests.support.tables import read_examples, write_workbook


def test_workbook_skips_titles_formats_cells_and_selects_sheet(tmp_path):
    rows = [["Tickets, March"], [], [None, " Text", "LABEL"], [None, 7, 1.0, "note"], []]
    rows.append([None, datetime.date(2020, 1, 2), True])
    path = write_workbook(tmp_path / "a.xlsx", notes=[["Read me", "first"]], tickets=rows)
    assert read_examples(path) == [("7", "1"), ("2020-01-02", "TRUE")]
    workbook = openpyxl.load_workbook(path)
    workbook["tickets"]["B4"].number_format = "000"
    workbook.copy_worksheet(workbook["tickets"])
    workbook.save(path)
    with pytest.raises(UserError, match=r"'tickets', 'tickets Copy'.*data\.sheet"):
        read_examples(path)
    assert read_examples(path, sheet="tickets")[0] == ("007", "1")


@pytest.mark.parametrize("value", ["=A1", "#N/A"])
def test_unreadable_cell_is_rejected_only_in_used_column(tmp_path, value):
    path = write_workbook(tmp_path / "a.xlsx", rows=[["text", "label", "other"], ["a", "b", value]])
    assert read_examples(path) == [("a", "b")]
    path = write_workbook(tmp_path / "b.xlsx", rows=[["text", "label"], ["a", "b"], ["c", value]])
    with pytest.raises(UserError, match="row 3: 'label' contains"):
        read_examples(path)
    assert read_examples(path, no_label=[value]) == [("a", "b")]


def test_hidden_sheet_is_read_only_when_named(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", **{name: [("text", "label"), (name, 1)] for name in "ab"})
    workbook = openpyxl.load_workbook(path)
    workbook["b"].sheet_state = "hidden"
    workbook.save(path)
    assert read_examples(path) == [("a", "1")]
    assert read_examples(path, sheet="b") == [("b", "1")]
    with pytest.raises(UserError, match="no sheet 'c'"):
        read_examples(path, sheet="c")


def test_sparse_cells_do_not_enlarge_table(tmp_path):
    examples = [(f"ticket {index}", "ab"[index % 2]) for index in range(40)]
    path = write_workbook(tmp_path / "a.xlsx", rows=[("text", "label"), *examples])
    workbook = openpyxl.load_workbook(path)
    workbook["rows"]["XFD1"] = "note"
    workbook["rows"]["A1048576"].number_format = "0.0"
    workbook.save(path)
    table = read_file(path, ReadOptions())
    assert (table.row_count, len(table.header), table.header[-1]) == (40, 35, "note")
    assert read_examples(path) == examples


def test_zip_bomb_is_rejected(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", rows=[("text", "label")])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/large.xml", b" " * 2**26)
    with pytest.raises(UserError, match="100 times its compressed size"):
        read_examples(path)
