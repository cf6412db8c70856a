"""Tables and folders as people save them, against the DataFrame that they hold."""

import csv
import gzip
import io
import json
import subprocess
from functools import partial
from pathlib import Path

import datasets
import pandas as pd
import pytest
from fastai.data.block import RegressionBlock
from fastai.data.transforms import FuncSplitter
from helpers import TINY_BERT
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoTokenizer

from longdoc_fastai import ChunkedTextDataLoaders, strip_html
from longdoc_fastai.io.documents import read_document
from longdoc_fastai.io.tables import read_table
from longdoc_fastai.text.inputs import Table

pytestmark = pytest.mark.filterwarnings("ignore:.*(empty text|Windows-1252)")

ROWS = [("NA", "01"), ('red, "w1"; é\nw2\tw3 | €', "1"), ("null", "01"), ("", "1"), ("2024", "1")]
SAMPLE = pd.DataFrame(ROWS, columns=["text", "label"])
OPTIONS = {"valid_pct": 0, "chunk_len": 16, "shuffle": False}


@pytest.fixture(scope="module")
def arch(tmp_path_factory):
    """Its tokenizer knows the words of the sample."""
    folder = tmp_path_factory.mktemp("encoder")
    AutoTokenizer.from_pretrained(TINY_BERT).save_pretrained(folder)
    AutoConfig.from_pretrained(TINY_BERT).save_pretrained(folder)
    return str(folder)


def content(dls):
    """All that training sees: the texts, the vocab and the batches."""
    batches = [(x.tolist(), y.tolist()) for dl in dls.loaders for x, y in dl]
    return dls.train.items.text.tolist(), list(getattr(dls, "vocab", [])), batches


def from_file(arch, path, **options):
    return ChunkedTextDataLoaders.from_csv(path, arch=arch, seed=0, **OPTIONS | options)


def from_df(arch, df, **options):
    return ChunkedTextDataLoaders.from_df(df, arch=arch, seed=0, **OPTIONS | options)


def csv_text(df=SAMPLE, **options):
    return df.to_csv(**{"index": False} | options)


def excel(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Read me": ["Exported in May"]}).to_excel(book, sheet_name="notes")
        typed = SAMPLE.astype(object).replace({"1": 1, "2024": 2024})
        typed.rename(columns=str.upper).to_excel(book, sheet_name="data", startrow=3, startcol=1)


def converted(kind, path):
    excel("book.xlsx")
    profile = f"-env:UserInstallation={Path('profile').absolute().as_uri()}"
    subprocess.run(
        ["soffice", profile, "--headless", "--convert-to", kind, "book.xlsx"], check=True, capture_output=True
    )


VARIANTS = {
    "clean.csv": csv_text().encode(),
    "bom.csv": csv_text().encode("utf-8-sig"),
    "utf16.txt": csv_text(sep="\t").encode("utf-16"),
    "utf16 without a mark.csv": csv_text().encode("utf-16-le"),
    "windows.csv": csv_text(sep=";").replace("\n", "\r\n").encode("cp1252"),
    "old mac.csv": csv_text().replace("\n", "\r").encode(),
    "pipes.CSV": csv_text(sep="|", quoting=csv.QUOTE_ALL).encode(),
    "sep line.csv": ("sep=:\n" + csv_text(sep=":")).encode("utf-8-sig"),
    "title.csv": ('"Contracts, 2026\ntext\n,,\n' + csv_text()).encode(),
    "empty rows.csv": csv_text().replace("01\n", "01\n\n,\n").encode(),
    "index.csv": csv_text(index=True).encode(),
    "from R.csv": csv_text(SAMPLE.set_axis(list("12345")), index=True, index_label=False, quoting=1).encode(),
    "headers.csv": csv_text(header=[" Text ", "LABEL"]).encode(),
    "trailing cells.csv": csv_text(SAMPLE.assign(a="", b=""), header=["text", "label", "", ""]).encode(),
    "spaced labels.csv": csv_text(SAMPLE.assign(label=" " + SAMPLE.label)).encode(),
    "packed.tsv.gz": gzip.compress(csv_text(sep="\t").encode()),
    "lines.jsonl": ("\r\n" + SAMPLE.replace("", None).to_json(orient="records", lines=True)).encode("utf-8-sig"),
    "packed.jsonl.gz": lambda path: SAMPLE.rename(columns=str.title).to_json(path, orient="records", lines=True),
    "array.json": lambda path: SAMPLE.to_json(path, orient="records"),
    "indented.json": lambda path: SAMPLE.to_json(path, orient="records", indent=2),
    "columns.json": SAMPLE.to_json,
    "table.parquet": lambda path: SAMPLE.replace("", None).to_parquet(path, index=True),
    "book.xlsx": excel,
    "book.ods": partial(converted, "ods"),
    "book.xls": partial(converted, "xls"),
    "dataset": lambda path: datasets.Dataset.from_pandas(SAMPLE).save_to_disk(path),
}


def write(name, what):
    what(name) if callable(what) else Path(name).write_bytes(what)
    return name


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_reads_as_the_clean_table(arch, name):
    clean = (
        SAMPLE.assign(text=SAMPLE.text.str.replace("\t", "")) if name == "book.ods" else SAMPLE
    )  # as LibreOffice does
    assert content(from_file(arch, write(name, VARIANTS[name]))) == content(from_df(arch, clean))


BROKEN = {
    "merged.tsv": (b'text\tlabel\nw1\ta\n"w2\ta\nw3\tb\nw4"\tb\n', "stray quote in line 3 .* up to line 5"),
    "merged, label first.csv": (b'label,text\na,"w2\na,w1\nb,w3"\nb,w4\n', "stray quote in line 2"),
    "never closed.csv": (b'text,label\nw1,a\n"w2,b\nw3,a\n', "line 3 is never closed"),
    "quotation.tsv": (b'text\tlabel\n"w1" w2\ta\n', "stray quote.*line 2"),
    "comma.csv": (b"text,label\nw1,a\nw2, w3,b\n", "Line 3 .* has 3 cell"),
    "line break.csv": (b"text,label\nw1\nw2,a\n", "Line 2 .* has 1 cell"),
    "no label.csv": (b'text,label\n"w1\nw2",a\nw3,\nw4,b\n', "label is missing in line 4"),
    "twice.csv": (b"text,label,label\nw1,a,b\n", "2 columns named 'label'"),
    "other names.csv": (b"body;label\nw1;a\n", r"no column 'text' in line 1 .*\['body', 'label'\]"),
    "mixed.csv": ("text,label\né,a\n".encode() + "é,b\n".encode("cp1252"), "line 2 .* UTF-8, but other lines"),
    "bad after a mark.csv": (b"\xef\xbb\xbftext,label\nw1,a\n\xe9,b\n", "line 3 .* not utf-8"),
    "cut short.csv.gz": (gzip.compress(csv_text().encode())[:-12], "cut short"),
    "empty.csv": (b"\n\n", "is empty"),
    "header only.csv": (b"text,label\n", "has no rows"),
    "fractions.csv": (b"text,label\nw1,0.5\nw2,2\n", "RegressionBlock"),
    "really a pdf.csv": (b"%PDF-1.7\n", "not a text file"),
    "broken.jsonl": (b'{"text": "w1", "label": "a"}\n{"text": "w2\n', "line 2 .* broken"),
    "array.json": (b'[["w1", "a"]]', "row 1 .* is a list, not a record"),
    "error.csv": (b"text,label\nw1,a\nw2,#N/A\n", "formula has failed in line 3"),
    "broken.parquet": (b"PAR1", "damaged"),
    "broken.xlsx": (b"text,label\n", "damaged"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_cause(arch, name):
    with pytest.raises(ValueError, match=BROKEN[name][1]):
        from_file(arch, write(name, BROKEN[name][0]))


def test_one_line_that_looks_like_a_row_proves_nothing_and_nine_do():
    letters = ["Dear Sir,\nPlease pay, with thanks", "Dear Sir,\nPlease pay, with thanks\nYours, Ann", "a\n7,b"]
    pd.DataFrame({"text": letters}).rename_axis("id").to_csv("a.csv")
    assert read_table(Table(Path("a.csv"), ["text"])).text.tolist() == letters
    lines = {3: '3,"Rent is due', 12: '12,The pipe is 5"'}
    Path("a.csv").write_text("\n".join(["id,text", *(lines.get(i, f"{i},No fever") for i in range(20))]))
    with pytest.raises(ValueError, match="stray quote in line 5 .* up to line 14"):
        read_table(Table(Path("a.csv"), ["text"]))


def test_the_remedies_that_the_errors_name(arch):
    def texts(name, **options):
        return sorted(read_table(Table(Path(write(name, BROKEN[name][0])), ["text", "label"], **options)).text)

    assert texts("merged.tsv", quoting=csv.QUOTE_NONE) == ['"w2', "w1", "w3", 'w4"']
    assert texts("merged.tsv", quoting=csv.QUOTE_ALL) == ["w1", "w2\ta\nw3\tb\nw4"]
    Path("short.csv").write_bytes("text,label\nŁ,a\n".encode("cp1250"))
    assert read_table(Table(Path("short.csv"), ["text", "label"], encoding="cp1250")).text.tolist() == ["Ł"]


@pytest.mark.filterwarnings("ignore:A file is not UTF-8")
@pytest.mark.parametrize("n_ascii", [0, 20_000])
@pytest.mark.parametrize(
    "encoding, text",
    [
        ("cp1250", "Najemca zapłaci czynsz do końca miesiąca"),
        ("cp1254", "Kiracı kirayı ayın başında öder"),
        ("cp1251", "договор"),
        ("shift_jis", "借主は家賃を支払う"),
        ("cp1252", "The price that the tenant pays for the flat is £500"),
        ("cp1252", "naïve – “x” § 3"),
        ("utf-8", "é \x1b[0m \0"),
    ],
)
def test_a_code_page_is_found_however_far_down_it_shows(encoding, text, n_ascii):
    Path("a.csv").write_bytes(("text,label\n" + "The rent is due.,a\n" * n_ascii + f"{text},b\n").encode(encoding))
    assert read_table(Table(Path("a.csv"), ["text", "label"])).text.iloc[-1] == text


@pytest.mark.filterwarnings("ignore:A file is not UTF-8")
@pytest.mark.parametrize(
    "declared, saved, text",
    [
        ("koi8-r", "koi8-r", "да"),
        ("iso-8859-2", "iso-8859-2", "ś"),
        ("iso-8859-1", "utf-8", "é"),
        ("utf-8", "cp1252", "café"),
    ],
)
def test_a_pages_charset_counts_if_its_bytes_fit_it(declared, saved, text):
    Path("a.html").write_bytes(f'<html>\n<meta charset="{declared}">\n<title/><p>{text}'.encode(saved))
    assert read_document(Path("a.html")) == text


def test_broken_markup_loses_no_text():
    assert strip_html("<div>x</b> " * 15_000).count("x") == 15_000 and strip_html("a" + "<!--" * 500_000) == "a"
    assert strip_html("<p>x<br><div>x</div>" * 30_000).count("x") == 60_000
    with pytest.raises(ValueError, match="20,000 tags open"):
        strip_html("<div>x</b> " * 1_000_000)


def test_what_is_assumed_or_skipped_is_said(arch):
    with pytest.warns(UserWarning, match="1 empty text.*line 6"):
        from_file(arch, write("a.csv", VARIANTS["clean.csv"]))
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        from_file(arch, write("a.csv", VARIANTS["windows.csv"]))
    with pytest.warns(UserWarning, match="Line 8 .* repeats the header"):
        assert len(from_file(arch, write("a.csv", VARIANTS["bom.csv"] * 2)).train_ds) == 10
    pd.DataFrame({"text": ["w" * 32_767, "red"], "label": [0, 1]}).to_excel("a.xlsx")
    with pytest.raises(ValueError, match="row 2 .* probably lost"):
        from_file(arch, "a.xlsx")


def test_fastais_signature_and_a_field_of_megabytes(arch):
    text, limit = 'w1, "w2"\n' * 350_000, csv.field_size_limit()
    pd.DataFrame([(text, 10), ("red", 2)]).to_csv("labels.csv", header=False, index=False)
    dls = ChunkedTextDataLoaders.from_csv(".", "labels.csv", None, arch=arch, valid_pct=0)
    assert set(dls.train.items[0]) == {text, "red"} and list(dls.vocab) == [2, 10] and csv.field_size_limit() == limit


@pytest.mark.parametrize(
    "columns, options",
    [
        ({"label": ["a; b", "", "b"]}, {"label_delim": ";"}),
        ({"label": ["1", "2", "1"]}, {"vocab": ["2", "1"]}),
        ({"a": [1, 0, 1], "b": [False, True, False]}, {"label_col": ["a", "b"]}),
        ({"label": [1.5, -2, 1e3]}, {"y_block": RegressionBlock}),
        ({"label": [10, 2, 2], "is_valid": [False, False, True]}, {"valid_col": "is_valid"}),
    ],
)
def test_each_kind_of_target(arch, columns, options):
    df = pd.DataFrame({"text": ["red", "green", "blue"]} | columns)
    df.to_csv("a.csv", sep=";", decimal=",")
    assert content(from_file(arch, "a.csv", **options)) == content(from_df(arch, df, **options))


def test_a_huggingface_dataset_gives_the_names_of_its_classes(arch):
    dataset = datasets.Dataset.from_pandas(SAMPLE).class_encode_column("label")
    assert dataset[0]["label"] == 0 and content(from_df(arch, dataset)) == content(from_df(arch, SAMPLE))


cells = st.text(st.sampled_from(list("ab NA01,;|\t\"'\n\\#=é€\0")), max_size=12)


@given(
    rows=st.lists(st.tuples(cells, st.sampled_from(["07", "7", "x y", "None"])), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
    header=st.permutations(["Text ", "LABEL", "id"]),
    above=st.sampled_from(["", "\n", "An export, of today; by us\n\n", "sep={}\n"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_random_tables_in_random_dialects(
    tmp_path_factory, rows, delimiter, quoting, ending, encoding, header, above, pack
):
    file, path = io.StringIO(), tmp_path_factory.getbasetemp() / "random.csv"
    writer = csv.DictWriter(file, header, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writeheader()
    writer.writerows({"Text ": text, "LABEL": label, "id": i} for i, (text, label) in enumerate(rows))
    path.write_bytes(pack((above.format(delimiter) + file.getvalue()).replace("\n", ending).encode(encoding)))
    df = read_table(Table(path, ["text", "label"]))
    assert list(zip(df.text, df.label, strict=True)) == rows


def make_folder(files):
    for name, text in files.items():
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return "docs"


def labelled(dl):
    return sorted(zip(dl.items.text, dl.items.label, strict=True))


def test_a_messy_folder_reads_as_a_clean_one(arch):
    files = {
        "Train/01/a.txt": "café\r\nw1".encode("cp1252"),
        "Train/01/2019/b.MD": "# red".encode("utf-16"),
        "Train/1/c.html": "<script>x</script><p>green &amp; blue</p>".encode("utf-8-sig"),
        "valid/1/d.txt.gz": gzip.compress(b"NA"),
    }
    system = ["Train/1/.DS_Store", "Train/1/._c.html", "Train/1/Thumbs.db", "Train/.git/a.txt", "__MACOSX/1/a.txt"]
    others = ["README.md", "Train/1/logo.svg", "test/1/e.txt"]
    folder = make_folder(files | dict.fromkeys(system + others, b"\0\xff"))
    Path(folder, "Train/1/loop").symlink_to("..")
    with pytest.warns(UserWarning, match="Skipped 3 file"):
        dls = ChunkedTextDataLoaders.from_folder(folder, arch=arch)
    assert labelled(dls.train) == [("# red", "01"), ("café\nw1", "01"), ("green & blue", "1")]
    assert labelled(dls.valid) == [("NA", "1")]


def test_label_folders_at_the_top(arch):
    folder = make_folder({f"{label}/{i}.txt": f"{label} {i}" for label in ("bus", "train", "unsup") for i in range(5)})
    dls = ChunkedTextDataLoaders.from_folder(folder, arch=arch, seed=0)
    assert (list(dls.vocab), len(dls.train_ds), len(dls.valid_ds)) == (["bus", "train", "unsup"], 12, 3)
    with pytest.warns(UserWarning, match="Skipped 5"):
        splitter = FuncSplitter(lambda path: path.stem == "4")
        dls = ChunkedTextDataLoaders.from_folder(folder, arch=arch, vocab=["train", "bus"], splitter=splitter)
    assert list(dls.vocab) == ["train", "bus"] and labelled(dls.valid) == [("bus 4", "bus"), ("train 4", "train")]
    with pytest.raises(ValueError, match="no documents among its 5"):
        ChunkedTextDataLoaders.from_folder("docs/bus", arch=arch)


def endless(start, filler):
    """Unpacks to a gigabyte, and then to an error that a reader which stops in time never meets."""
    return gzip.compress(start) + gzip.compress(filler * (10**6 // len(filler))) * 1000 + b"never reached"


HUGE = pd.DataFrame({"text": ["red", "w" * 10**6], "label": [0, 1]})
BOMBS = {
    "one line.csv.gz": (lambda: endless(b"text,label\nred,a\n", b"w"), "Line 3"),
    "many lines.csv.gz": (lambda: endless(b'text,label\nred,a\n"', b"w\n"), "line 3"),
    "a.jsonl.gz": (lambda: endless(json.dumps({"text": "w"})[:-2].encode(), b"w"), "Line 1"),
    "a.parquet": (lambda: HUGE.to_parquet, "rows 1 to 2"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_unpacks_to_a_huge_document(arch, name):
    with pytest.raises(ValueError, match=f"{BOMBS[name][1]}.* longer than the limit of 1,000 characters"):
        from_file(arch, write(name, BOMBS[name][0]()), max_chars=1000)


def test_the_limit_names_the_document_and_can_be_raised(arch):
    folder = make_folder({"a/long.txt.gz": gzip.compress(b"w\n" * 501), "b/short.txt": "red"})
    with pytest.raises(ValueError, match="long.txt.gz is longer than the limit of 1,001"):
        ChunkedTextDataLoaders.from_folder(folder, arch=arch, max_chars=1001)
    assert len(ChunkedTextDataLoaders.from_folder(folder, arch=arch, max_chars=1002).train_ds) == 2
    with pytest.raises(ValueError, match="row 1 of column 'text' is longer than the limit of 50,000,000"):
        from_df(arch, HUGE.assign(text=["red", "w" * 50_000_001]))
