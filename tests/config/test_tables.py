"""A table gives the same tasks however it was saved, or a message with the cause and the row."""

import datetime

import openpyxl
import pytest
from odf.opendocument import OpenDocumentSpreadsheet
from odf.table import Table, TableCell, TableRow
from odf.text import P

from dispatcher import ConfigError, Task

CLEAN = 'sample,T,read_1\n007,300,größe.fq\nit\'s $HOME,1.5,"a,b;c"\n'
ROWS = [["sample", "T", "read_1"], ["007", 300, "größe.fq"], ["it's $HOME", 1.5, "a,b;c"]]
SEMICOLONS = 'sample;T;read_1\r\n007;300;größe.fq\r\nit\'s $HOME;1.5;"a,b;c"\r\n'
TABS = "sample\tT\tread_1\r\n007\t300\tgröße.fq\r\nit's $HOME\t1.5\ta,b;c\r\n"
EXPECTED = [
    ("007", "run 007 300 'größe.fq'", {"sample": "007", "T": "300", "read_1": "größe.fq"}),
    ("it's $HOME", "run 'it'\"'\"'s $HOME' 1.5 'a,b;c'", {"sample": "it's $HOME", "T": "1.5", "read_1": "a,b;c"}),
]


def tasks_of(path, command="run {sample} {T} {read_1}", **fields):
    tasks = Task.map(command, path, **{"task_work_path": "{sample}", **fields})
    return [(task.task_work_path, task.command, task.params) for task in tasks]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="samples.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def workbook(path, **sheets):
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
    else:
        book = OpenDocumentSpreadsheet()
        for name, rows in sheets.items():
            book.spreadsheet.addElement(sheet := Table(name=name))
            for row in rows:
                sheet.addElement(line := TableRow())
                for value in row or [""]:
                    kind = {"valuetype": "string"} if isinstance(value, str) else {"valuetype": "float", "value": value}
                    line.addElement(cell := TableCell(**kind))
                    cell.addElement(P(text=str(value)))
    book.save(path)
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        SEMICOLONS,
        f"sep=;\r\n{SEMICOLONS}",
        f"Samples of May, 2nd batch;;\r\n;;\r\n{SEMICOLONS};;\r\n;;\r\n",
        TABS.encode("utf-16"),
        TABS.encode("utf-16-le"),
        f"# made by hand, on a Monday, in a hurry, twice\n\n{CLEAN}\n\n",
        f"Sample\n{CLEAN}",
        CLEAN.replace("sample,T,read_1", " Sample , t ,READ 1"),
        CLEAN.replace("sample,", "# sample,").replace("\n007,300,", "\n\n007, 300, "),
        "".join(f",{line},\n" for line in CLEAN.splitlines()),
    ],
)
def test_a_text_table_as_people_save_it(saved, content):
    assert tasks_of(saved(content)) == EXPECTED


@pytest.mark.parametrize("name", ["book.xlsx", "book.ods"])
def test_a_workbook_as_people_save_it(tmp_path, name):
    messy = [["Samples"], [], ["", "SAMPLE", "t", "Read 1"], ["", *ROWS[1]], [], ["", *ROWS[2]]]
    path = workbook(tmp_path / name, Notes=[["See the next sheet"]], Data=messy)
    assert tasks_of(path) == EXPECTED
    workbook(path, May=ROWS[:2], June=ROWS)
    with pytest.raises(ConfigError, match=f"May, June fit equally well. Name one, as in .*{name}#May"):
        tasks_of(path)
    assert tasks_of(f"{path}#June") == EXPECTED


def test_a_workbooks_cells_become_plain_text(tmp_path):
    cells = [0.1 + 0.2, 12345678901, True, datetime.date(2024, 1, 2), datetime.timedelta(hours=25, minutes=30)]
    path = workbook(tmp_path / "book.xlsx", Data=[["sample"], *([cell] for cell in cells)])
    assert [each[0] for each in tasks_of(path, "true")] == ["0.3", "12345678901", "TRUE", "2024-01-02", "25:30:00"]
    workbook(path, Data=[["sample"], ["a"], ["#DIV/0!"]])
    with pytest.raises(ConfigError, match="row 3: sample is #DIV/0!"):
        tasks_of(path, "true")
    workbook(path, Data=[*ROWS, ["c", None, "x"]])
    with pytest.raises(ConfigError, match="row 4: it has no value for T, as below a merged cell or"):
        tasks_of(path)


def test_one_column_is_not_split_and_columns_may_differ_in_case_alone(saved):
    assert [each[0] for each in tasks_of(saved("sample\nSample\na b, c\n"), "true")] == ["Sample", "a b, c"]
    assert tasks_of(saved("sample,t,T\na,1,300\n"), "run {T} {t}")[0][1] == "run 300 1"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("sample,T,read_1\n", "no rows below its header"),
        ("Title\nsampel,T,read_1\na,1,x\n", r"row 2: there is no column 'sample' \(did you mean 'sampel'"),
        ("sample,T,read_1,Sample\na,1,x,b\n".replace("sample", "SAMPLE"), r"row 1: \{sample\} fits 2 columns"),
        ("sample,T,read_1\na,1,5,x\n", "row 2: it has more cells than the header"),
        ("sample;T;read_1\n\na;1,5;x\n", "row 3: T is 1,5, which may be a number with a decimal comma"),
        (f"{CLEAN}Total: 2\n", "row 4: it has no value for T, read_1"),
        (f"{CLEAN}Total,301.5,\n", "row 4: 'Total' may sum up the others"),
        (f"{CLEAN}{CLEAN}", "row 4: it repeats the header"),
        (f"{CLEAN}#b,1,x\n", "row 4: it may be a comment"),
        ('sample,T,read_1\na,1,"x\nb,2,y\n', "line 2: .*double quote missing"),
        ("sample,T,read_1\n,1,x\n", r"row 2: \{sample\} is empty, and is a part of task_work_path"),
        ("sample,T,read_1\n../up,1,x\n", "row 2: task_work_path '../up' leaves the work dir"),
        ("sample,T,read_1\n/etc,1,x\n", "row 2: task_work_path '/etc' leaves the work dir"),
        ("sample,T,read_1\na,1,x\nb,1,x\na,2,y\n", "row 2 and .*row 4 would share the folder a and the output out"),
        (CLEAN.encode("cp1252"), "line 2: not valid utf-8; save the file as UTF-8"),
    ],
)
def test_what_is_ambiguous_names_the_cause_and_the_row(saved, content, words):
    with pytest.raises(ConfigError, match=words):
        tasks_of(saved(content), backward_files=["out"])


def test_quotes_say_that_a_comma_or_a_hash_is_meant(saved):
    assert tasks_of(saved('sample;T;read_1\n"#3";"1,5";\n'))[0][1] == "run '#3' 1,5 ''"


def test_a_file_that_is_no_workbook_says_so(saved):
    with pytest.raises(ConfigError, match=r"book\.xlsx cannot be read as a workbook"):
        tasks_of(saved(CLEAN, "book.xlsx"))
