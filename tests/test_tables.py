"""Tables as people save them, against the values that were written."""

import openpyxl
import pandas as pd
import pytest
import torch

from flwr_split import ConfigError
from flwr_split.data import load

TABLE = """patient_id,Body Weight,sex,level,split
7,41.5,F,1.5,train
8,52,M,2.25,train
9,1063.25,F,3,test
10,74,M,4.5,val
"""
EUROPEAN = TABLE.replace(",", ";").replace(".", ",")
CELLS = [line.split(",") for line in TABLE.splitlines()]


def csv(folder, text, **reading):
    (folder / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load(str(folder / "table.csv"), **({"target": "level"} | reading))


def column(folder, cells, separator=";", **reading):
    """Return what a model is fed for a column's cells."""
    rows = "".join(f"{cell}{separator}{n % 2}{separator}train\n" for n, cell in enumerate(cells))
    data = csv(folder, f"x{separator}level{separator}split\n{rows}", **reading)
    return data.records.inputs.encode(data.schema, []).flatten().tolist()


def assert_is_the_table(data):
    assert data.schema.features == ["body_weight", "sex=m"]
    assert data.train.inputs.tolist() == [[41.5, 0], [52, 1]]
    assert data.test.inputs.tolist() == [[1063.25, 0]]
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([[1.5], [2.25]], [[3]])


FORMS = {
    "clean": TABLE,
    "windows": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "case and spaces": TABLE.replace(",", " , ").upper(),
    "empty rows and columns": TABLE.replace("\n", ",\n\n") + ",,,,,\n  \n",
    "decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1063", "1.063"),
    "spaced thousands": EUROPEAN.replace("1063", "1\N{NO-BREAK SPACE}063"),
    "quoted thousands": TABLE.replace("1063.25", '"1,063.25"'),
    "tabs": TABLE.replace(",", "\t"),
    "title": "Export of level, by patient\nTarget;level\n\n" + EUROPEAN,
    "padded title": "Export,,,,\n" + TABLE,
    "reversed": "\n".join(",".join(row[::-1]) for row in CELLS),
    "row numbers": "\n".join(",".join([str(n or ""), *row]) for n, row in enumerate(CELLS)),
}


@pytest.mark.parametrize("form", FORMS)
def test_text_files(tmp_path, form):
    assert_is_the_table(csv(tmp_path, FORMS[form]))


@pytest.fixture
def frame(tmp_path):
    (tmp_path / "clean.csv").write_text(TABLE)
    return pd.read_csv(tmp_path / "clean.csv")


def test_parquet(tmp_path, frame):
    frame.astype({"sex": "category"}).set_axis([5, 1, 2, 9]).to_parquet(tmp_path / "t.parquet")
    assert_is_the_table(load(str(tmp_path / "t.parquet"), target="level"))


def test_a_workbook_with_a_title_a_legend_and_numbers_stored_as_text(tmp_path, frame):
    book = openpyxl.Workbook()
    book.active.append(["level", "What is measured"])
    sheet = book.create_sheet("Data")
    for row in [["Export"], [], list(frame), *frame.to_numpy().tolist()]:
        sheet.append([None, *row])
    sheet["C4"] = " 41.5"
    book.save(tmp_path / "t.xlsx")
    assert_is_the_table(load(str(tmp_path / "t.xlsx"), target="level"))
    sheet["C5"] = "high"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(ConfigError, match=r"t\.xlsx, row 5, has 'high'"):
        load(str(tmp_path / "t.xlsx"), target="level")
    book.copy_worksheet(sheet)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(ConfigError, match="on several sheets"):
        load(str(tmp_path / "t.xlsx"), target="level")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_a_typed_number_is_never_taken_for_thousands(tmp_path, frame, suffix):
    frame["Body Weight"] = [1.015, 1.025, 1.125, 1.0]
    path = tmp_path / f"t.{suffix}"
    frame.to_excel(path) if suffix == "xlsx" else frame.to_parquet(path)
    inputs = load(str(path), target="level", decimal=",").train.inputs
    assert inputs[:, 0].tolist() == pytest.approx([1.015, 1.025])


def test_thousands_are_never_guessed(tmp_path):
    for cells in (["1.234", "5"], ["1,234", "5"]):
        with pytest.raises(ConfigError, match=r"row 2, has '1.234' .* decimals or thousands"):
            column(tmp_path, cells)
    assert column(tmp_path, ["1.250", "5"], decimal=",") == [1250, 5]
    assert column(tmp_path, ["1.250", "5"], decimal=".") == [1.25, 5]
    assert column(tmp_path, ["1.250", "5"], ",") == [1.25, 5]
    assert column(tmp_path, ["1,250", "0,5", "1 000,5", "-2E1", "+3"]) == [
        1.25,
        0.5,
        1000.5,
        -20,
        3,
    ]
    with pytest.raises(ConfigError, match="decimals or thousands"):
        csv(tmp_path, "x;level\n1.015;0,5\n1.020;1,5\n")


def test_missing_cells_get_the_training_mean_and_are_reported(tmp_path):
    text = TABLE + "11,,n/a,1.5,train\n12,?,Other,2.5,test\n13,5,F,,train\n"
    data = csv(tmp_path, text)
    assert data.train.inputs[2:].tolist() == data.test.inputs[1:].tolist() == [[46.75, 0.5]]
    assert "Left out for want of a label: 1 row(s) (8)." in data.notes
    assert "The mean stands in where 'body_weight' is missing: 2 row(s) (6, 7)." in data.notes


def test_options(tmp_path):
    data = csv(tmp_path, TABLE, target="Sex", ignore="body-weight", evaluate_on="val")
    assert (data.schema.features, data.schema.names) == (["level"], ["f", "m"])
    assert data.test.labels.tolist() == [1]
    assert csv(tmp_path, TABLE, target="sex", classes="X, M, F").train.labels.tolist() == [2, 1]
    assert column(tmp_path, ["1", "2a", "1.0", "2A"] * 3, categorical="x") == [0, 1] * 6


def test_identifiers_are_not_features(tmp_path):
    names = ["ID", "PatientID", "MRN", "Last Name", "visit_no", "SampleId", "lipid", "valid", "PT"]
    frame = pd.DataFrame({name: torch.arange(30) % 7 for name in names}).assign(level=[0, 1] * 15)
    assert csv(tmp_path, frame.to_csv()).schema.features == ["lipid", "pt", "valid"]
    for numbers in (range(500, 530), range(4_000_000, 7_000_000, 100_003)):
        with pytest.raises(ConfigError, match="look like identifiers in the column 'x'"):
            column(tmp_path, numbers)
        assert column(tmp_path, numbers, keep="x") == list(numbers)
    with pytest.raises(ConfigError, match="30 different texts in the column 'x'"):
        column(tmp_path, [f"seen on day {n} here" for n in range(30)])


@pytest.mark.parametrize(("title", "group"), [("Patient No", ""), ("family", "family")])
def test_a_patient_stays_on_one_side(tmp_path, title, group):
    rows = "".join(f"{n % 20:0{1 + n // 50}},{n % 20},{n % 2}\n" for n in range(100))
    data = csv(tmp_path, f"{title},who,level\n{rows}", group=group)
    train, test = (set(part.inputs.flatten().tolist()) for part in (data.train, data.test))
    assert (data.schema.features, len(train), len(test), train & test) == (["who"], 16, 4, set())


PATIENT_TITLES = ["record_id", "study_id", "USUBJID", "Patient No.", "Patient #", "Patienten-ID"]


@pytest.mark.parametrize("title", [*PATIENT_TITLES, "Patient.ID", "Fallnummer", "hospital_number"])
def test_patients_are_found_as_exports_name_them(tmp_path, title):
    rows = "".join(f"{n},{n % 3},{7 * (n % 20)},{n % 20},{n % 2}\n" for n in range(100))
    data = csv(tmp_path, f"id,site_id,{title},who,level\n{rows}")
    train, test = (set(part.inputs.flatten().tolist()) for part in (data.train, data.test))
    assert (data.schema.features, len(train), len(test), train & test) == (["who"], 16, 4, set())


def test_a_few_studies_are_not_patients(tmp_path):
    rows = "".join(f"{n % 2},{n % 7},{n % 3}\n" for n in range(50))
    assert len(csv(tmp_path, f"study_id,x,level\n{rows}").test) == 10


@pytest.mark.parametrize(
    ("copies", "labels"),
    [([2, 1], ["ill", "well"]), (["C50", "Z00"], [1, 0]), ([2.59, 3.9, 5.2], [100.1, 151, 201])],
)
def test_the_target_is_not_a_feature(tmp_path, copies, labels):
    text = pd.DataFrame({"x": copies * 15, "level": labels * 15}).to_csv(index=False)
    with pytest.raises(ConfigError, match="the target again in the column 'x'"):
        csv(tmp_path, text)
    assert len(csv(tmp_path, text, keep="x").schema.features) == 1
    assert len(csv(tmp_path, f"{text}{copies[0]},{labels[1]}\n").schema.features) == 1


@pytest.mark.parametrize("code", [-99, 999])
def test_a_code_for_a_missing_value_is_not_a_measurement(tmp_path, code):
    cells = [20, 35, 99, 140, 99] * 8
    assert column(tmp_path, cells) == cells
    with pytest.raises(ConfigError, match=f"row 42, has '{code}' .* code for a missing value"):
        column(tmp_path, [*cells, code, code])
    assert column(tmp_path, [*cells, code, code], keep="x")[-1] == code
    with pytest.raises(ConfigError, match=r"'level', which looks like a code"):
        csv(tmp_path, "x,level\n" + "".join(f"1,{n}\n" for n in [*cells, 0.5, code, code]))


@pytest.mark.parametrize("mark", [".", "?", "#NULL!", "#DIV/0!"])
def test_what_spss_and_excel_write_for_no_value_is_missing(tmp_path, mark):
    rows = f"1,f,a,train\n3,m,b,train\n{mark},{mark},a,train\n5,f,{mark},train\n4,m,b,test\n"
    data = csv(tmp_path, f"x,sex,level,split\n{rows}")
    assert (data.schema.names, data.train.inputs.tolist()[2:]) == (["a", "b"], [[0.5, 2]])


def test_whole_numbers_are_classes_only_if_they_look_it(tmp_path):
    def table(labels):
        return "x,level\n" + "".join(f"1,{label}\n" for label in labels)

    assert csv(tmp_path, table(range(50, 150))).regression
    assert csv(tmp_path, table([0.0, 10.0, 2.0] * 9)).schema.names == ["0", "2", "10"]
    with pytest.raises(ConfigError, match="could hold classes or quantities"):
        csv(tmp_path, table([10, 20, 30]))


FAULTS = {
    "row 3, has '2,25' in the column 'level', where": TABLE.replace("2.25", '"2,25"'),
    "row 3, has 6 cell": TABLE.replace("2.25", "2,25"),
    "row 5, has 4 cell": TABLE.removesuffix(",val\n"),
    "row 3, has '<5' in the column 'body_weight'": TABLE.replace("52", "<5"),
    "row 3, has '1e99' in the column 'body_weight'": TABLE.replace("52", "1e99"),
    "row 2, has '150 cm'": "height,level\n150 cm,0.5\n150 cm,1.5\n",
    "row 2, has 'mmol/l'": "x,level\nkg,mmol/l\n1,0.5\n",
    "row 6, has 'Total' .* not a sample": TABLE + "Total,1230.75,,11.25,train\n",
    "row 3, cannot be read": TABLE.replace("52", '"52'),
    "row 4, is held out, but its patient": TABLE.replace("9,", "07,"),
    "row 3, has no value in the column 'patient_id'": TABLE.replace("8,", ","),
    "row 5, has 'dev' in the column 'split'": TABLE.replace("val\n", "dev\n"),
    "row 2, has a value in column 3": TABLE.replace("sex", ""),
    r"no column 'level' \(did you mean 'levels'": TABLE.replace("level", "levels"),
    "two columns named 'body_weight'": TABLE.replace("sex", "BODY_WEIGHT"),
    "not UTF-8 text": TABLE.replace("sex", "gén").encode("latin-1"),
    "as R's write.table": '"x","level"\n"1",5,0.5\n"2",6,1.5\n',
    "no rows below": TABLE.splitlines()[0],
    "is empty": "",
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_is_wrong_is_named(tmp_path, message):
    with pytest.raises(ConfigError, match=f"table.csv.*{message}"):
        csv(tmp_path, FAULTS[message])


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_a_file_of_another_format_is_refused(tmp_path, name):
    (tmp_path / name).write_text(TABLE)
    with pytest.raises(ConfigError, match=f"{name} is not a"):
        load(str(tmp_path / name), target="level")
