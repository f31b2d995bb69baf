import csv
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cnewscls.errors import InputError
from cnewscls.formats.labelled import LabelRules, read_labelled
from cnewscls.formats.writer import open_writer
from cnewscls.settings.reading import ReadOptions

SEVERAL = LabelRules(multi_label=True)
LISTS = [["体育"], ["财经"], ["体育", "财经"]]
STORED = {
    "a.jsonl": "".join(json.dumps({"text": "文", "label": names}) + "\n" for names in LISTS),
    "joined.csv": "label,text\n体育,文\n财经,文\n体育 | 财经,文\n",
    "pandas.csv": "label,text\n['体育'],文\n['财经'],文\n\"['体育', '财经']\",文\n",
    "joined.txt": "体育\t一则新闻的全部正文\n财经\t一则新闻的全部正文\n体育|财经\t一则新闻的全部正文\n",
    "fasttext.txt": "__label__体育 文\n__label__财经 文\n__label__体育 __label__财经 文\n",
}
SHEET = ["file", "row", "text", "suggested_label", "label"]


def labels_of(path, rules, **options):
    with read_labelled(str(path), ReadOptions(**options), rules=rules) as source:
        return [label for batch in source.batches() for label in batch["label"].to_pylist()]


@pytest.mark.parametrize("name", STORED)
def test_several_labels_are_a_list_or_a_bad_row_that_names_the_flag(save, name):
    path = save(name, STORED[name])
    assert labels_of(path, SEVERAL) == LISTS
    with pytest.raises(InputError, match=r"line [34]: the row has several labels.*--multi-label"):
        labels_of(path, LabelRules())
    assert labels_of(path, LabelRules(), skip_bad_rows=True) == ["体育", "财经"]


def test_a_list_is_tidied_and_may_be_empty(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": list("abc"), "label": [[" 甲", "甲", "乙|丙"], [], None]}), path)
    assert labels_of(path, SEVERAL) == [["甲", "乙|丙"], [], []]


def test_a_label_is_joined_only_if_its_parts_are_labels(save):
    assert labels_of(
        save("a.txt", "体育\t一则新闻的全部正文\n体育,健身\t一则新闻的全部正文\n"), LabelRules()
    ) == ["体育", "体育,健身"]
    path = save(
        "b.txt", "体育\t一则新闻的全部正文\n财经\t一则新闻的全部正文\n体育,财经\t一则新闻的全部正文\n"
    )
    with pytest.raises(InputError, match="--label-separator ','"):
        labels_of(path, SEVERAL)
    assert labels_of(path, LabelRules(multi_label=True, label_separator=",")) == LISTS


def test_parts_that_come_in_a_later_file_get_a_warning(save, tmp_path, caplog):
    save("a.csv", "label,text\n体育#财经,文\n")
    save("b.csv", "label,text\n体育,文\n财经,文\n")
    assert len(labels_of(tmp_path, LabelRules())) == 3
    assert "'体育#财经' is made of other labels" in caplog.text


def test_levels_come_from_one_column_or_two(save):
    path = save("a.csv", "label,sub,text\n财经 - 股票 - A股,,文\n体育, 足球,文\n")
    assert labels_of(path, LabelRules(level_separator="-")) == ["财经-股票 - A股", "体育"]
    assert labels_of(path, LabelRules(level_separator="/", sublabel_column="sub"))[1] == "体育/足球"


def test_declared_labels_are_renamed_and_others_may_all_be_skipped(save):
    path = save("a.csv", "label,text\n1,文\n" + "2,文\n" * 5)
    rules = LabelRules(declared={"1": "体育", "体育": "体育"})
    with pytest.raises(InputError, match="line 3: the label '2' is not one of --labels"):
        labels_of(path, rules)
    assert labels_of(path, rules, skip_bad_rows=True) == ["体育"]


def test_skipping_may_not_drop_most_rows_or_a_class(save):
    with pytest.raises(InputError, match=r"would leave out 2 of its 3 rows.*line 3"):
        labels_of(save("a.csv", "label,text\n甲,文\n,文\n,文\n"), LabelRules(), skip_bad_rows=True)
    save("class.txt", "甲\n乙\n")
    with pytest.raises(InputError, match="every row of the class '7'"):
        labels_of(
            save("a.txt", "0\t一则新闻的全部正文\n1\t一则新闻的全部正文\n7\t一则新闻的全部正文\n" * 3),
            LabelRules(),
            skip_bad_rows=True,
        )


def test_numbers_from_one_are_refused_until_the_class_list_gives_them(save):
    path = save("a.txt", "主队夺冠\t1\n央行降息\t2\n")
    save("class.txt", "体育\n财经\n")
    with pytest.raises(InputError, match=r"run from 1 to 2.*`1 体育`"):
        labels_of(path, LabelRules(), skip_bad_rows=True)
    for listed in ("1 体育\n2 财经\n", "财经\t2\n体育\t1\n"):
        save("class.txt", listed)
        assert labels_of(path, LabelRules()) == ["体育", "财经"]


def test_hugging_face_s_numbers_get_the_names_in_the_schema(tmp_path):
    names = {"names": ["体育", "财经"], "_type": "ClassLabel"}
    metadata = {
        "huggingface": json.dumps({"info": {"features": {"label": names, "tags": {"feature": names}}}})
    }
    path = tmp_path / "a.parquet"
    columns = {"text": list("abc"), "label": [1, 0, -1], "tags": [[0], [1], [0, 1]]}
    pq.write_table(pa.table(columns, metadata=metadata), path)
    with pytest.raises(InputError, match="row 3: the row has no label"):
        labels_of(path, LabelRules())
    assert labels_of(path, LabelRules(), skip_bad_rows=True) == ["财经", "体育"]
    assert labels_of(path, SEVERAL, label_column="tags") == LISTS


@pytest.fixture(params=["csv", "xlsx"])
def sheet(request, tmp_path):
    def sheet(rows, header=SHEET):
        path = tmp_path / f"check.{request.param}"
        rows = [header, *(["in.csv", 1, *row] for row in rows)]
        if request.param == "csv":
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(rows)
        else:
            book = openpyxl.Workbook()
            for row in rows:
                book.active.append(row)
            book.save(path)
        return str(path)

    return sheet


@pytest.mark.parametrize(("rules", "label"), [(LabelRules(), "财经"), (SEVERAL, ["财经"])])
def test_a_sheet_gives_its_filled_rows_whatever_columns_are_asked_for(sheet, rules, label):
    path = sheet([["主队夺冠", "体育", None], ["央行降息", "体育", "财经"], ["客队失利", "体育", " "]])
    with read_labelled(path, ReadOptions(text_columns=("title",), label_column="y"), rules=rules) as source:
        [batch] = source.batches()
    assert batch.to_pylist() == [{"text": "央行降息", "label": label, "row": 3}]
    assert (source.is_sheet, source.unfilled, source.column_names) == (True, 2, SHEET)


@pytest.mark.parametrize(
    ("rows", "header", "message"),
    [
        ([["文", "体育", None]], SHEET, "no row has a label yet"),
        ([["文", "体育"]], SHEET[:-1], "`label` column was deleted"),
        ([["体育", "体育"]], SHEET[:2] + SHEET[3:], "`text` column was deleted"),
        ([["文", "体育", "体育"], ["文", "体育", "#N/A"]], SHEET, " 3: .*error value, #N/A"),
    ],
)
def test_a_bad_sheet_gets_its_own_error(sheet, pairs, rows, header, message):
    with pytest.raises(InputError, match=message):
        pairs(sheet(rows, header))


def test_a_csv_sheet_loses_the_guard_against_formulas(tmp_path, pairs):
    batch = pa.record_batch(
        {"text": ["=涨停", "'引语'"], "suggested_label": ["a", "a"], "label": ["+1档", "a"]}
    )
    path = tmp_path / "a.csv"
    with path.open("wb") as sink, open_writer(sink, "a.csv", batch.schema, spreadsheet_safe=True) as writer:
        writer.write(batch)
    assert pairs(path) == [("+1档", "=涨停"), ("a", "'引语'")]


def rows_of(path, rules=LabelRules(), **options):  # noqa: B008
    with read_labelled(str(path), ReadOptions(**options), rules=rules) as source:
        return [row for batch in source.batches() for row in batch.to_pylist()]


def test_a_label_is_the_llm_s_until_an_editor_changes_or_confirms_it(sheet):
    rows = [
        ["甲", "体育", "体育", "qwen", "random"],
        ["乙", "体育", "财经", "qwen", "chosen"],
        ["丙", "体育", "体育", None, "chosen"],
        ["丁", None, "体育", "qwen", "random"],
    ]
    found = rows_of(sheet(rows, [*SHEET, "labelled_by", "sample"]))
    assert [row["by_llm"] for row in found] == [True, False, False, True]
    assert [row["chosen"] for row in found] == [False, True, True, False]
    assert rows_of(sheet([["甲", "体育", "体育", 1]], [*SHEET, "unsure_rank"]))[0]["chosen"]


def test_the_filled_rows_of_a_suggested_class_carry_its_whole_weight(sheet, save):
    rows = [["甲", "体育", "财经", 10], ["乙", "体育", None, 10], ["丙", "财经", "财经", 2.5]]
    assert [row["weight"] for row in rows_of(sheet(rows, [*SHEET, "weight"]))] == [20, 2.5]
    with pytest.raises(InputError, match="2: the weight '重' is not a number"):
        rows_of(sheet([["甲", "体育", "财经", "重"]], [*SHEET, "weight"]))
    assert rows_of(save("a.csv", "label,text,weight,sample\n体育,文,3,chosen\n"))[0].keys() == {
        "text",
        "label",
        "row",
    }
