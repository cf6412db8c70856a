"""PDF and Word files in, by every door, and the bad ones named."""

import gzip
import multiprocessing
import os
import re
import shutil
import zipfile
from pathlib import Path

import docx
import pandas as pd
import pytest
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from helpers import make_quick_learner, words
from office import SCAN, compound_file, write_docx, write_pdf
from pandas.testing import assert_frame_equal
from PIL import Image

from longdoc_fastai import ChunkedTextDataLoaders, read_document
from longdoc_fastai.io import documents
from longdoc_fastai.io import documents as many_documents

W = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
LONG = "The tenant pays the rent. " * 10


def test_a_pdf_has_its_pages_blank_ones_too():
    path = write_pdf("a.PDF", ["One.\nTwo.", "", "Café three."])
    assert read_document("a.PDF") == "One.\nTwo.\f\fCafé three."
    Path("a.pdf.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read_document("a.pdf.gz") == read_document(path)


def test_a_word_file_reads_as_word_shows_it():
    document = docx.Document()
    document.sections[0].header.add_paragraph("Head")
    document.add_paragraph("Before.")
    table = document.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Merged"
    table.cell(1, 0).text, table.cell(1, 1).text = "Rent", "900"
    runs = """<w:r><w:t>Pay</w:t><w:footnoteReference w:id="2"/></w:r>
        <w:del><w:r><w:delText>never</w:delText></w:r></w:del>
        <w:ins><w:r><w:t xml:space="preserve"> now</w:t></w:r></w:ins>
        <w:r><w:rPr><w:vanish/></w:rPr><w:t>hidden</w:t></w:r>
        <w:sdt><w:sdtContent><w:hyperlink><w:r><w:t>.</w:t></w:r></w:hyperlink></w:sdtContent></w:sdt>"""
    after = '<w:r><w:br w:type="page"/><w:lastRenderedPageBreak/><w:t>Two.</w:t>'
    after += "<w:lastRenderedPageBreak/><w:t>Three.</w:t></w:r>"
    for content in (runs, after):
        document.element.body.sectPr.addprevious(parse_xml(f"<w:p {W}>{content}</w:p>"))
    notes = (
        f'<w:footnotes {W}><w:footnote w:id="2"><w:p><w:r><w:t>In cash.</w:t></w:r></w:p></w:footnote></w:footnotes>'
    )
    part = Part(PackURI("/word/footnotes.xml"), docx.opc.constants.CONTENT_TYPE.WML_FOOTNOTES, notes.encode())
    document.part.relate_to(part, docx.opc.constants.RELATIONSHIP_TYPE.FOOTNOTES)
    document.save("a.docx")
    assert read_document("a.docx") == "Head\n\nBefore.\n\nMerged\n\nRent\t900\n\nPay now.\n\nIn cash.\n\n\fTwo.\fThree."


def write_bad_files(folder):
    (folder := Path(folder)).mkdir(exist_ok=True, parents=True)
    pdf, word = write_pdf(folder / "cut.pdf", [LONG]).read_bytes(), write_docx(folder / "cut.docx", [LONG]).read_bytes()
    write_pdf(folder / "scan.pdf", [SCAN, [SCAN, "ACME-0001"]])
    write_pdf(folder / "partly.pdf", [LONG, SCAN, LONG])
    write_pdf(folder / "locked.pdf", [LONG], password="secret")
    contents = {"cut.pdf": pdf[:300], "cut.docx": word[:900], "empty.pdf": b"", "text.docx": b"Rent"}
    contents |= {
        "locked.docx": compound_file({"EncryptedPackage": b"secret"}),
        "~$lease.docx": b"\x04Anna",
        "old.doc": b"\xd0\xcf",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    with zipfile.ZipFile(folder / "bomb.docx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", bytes(40 * 2**20))
    causes = {
        "scan.pdf": "OCR",
        "partly.pdf": "page 2 of 3.*OCR",
        "bomb.docx": "damaged",
        "old.doc": "damaged",
    }
    causes |= {"text.docx": "wrong extension"}
    causes |= dict.fromkeys(["locked.pdf", "locked.docx"], "password") | dict.fromkeys(
        ["cut.pdf", "cut.docx"], "damaged"
    )
    return causes | {"empty.pdf": "is empty", "~$lease.docx": "lock file"}


def test_a_bad_file_is_named_with_its_cause_and_costs_no_other_its_answer(arch):
    causes, learn = write_bad_files("in"), make_quick_learner(arch, data={"max_chars": 5000})
    write_pdf("in/good.pdf", ["red red", words(30)])
    with pytest.warns(UserWarning, match=f"{len(causes)} document.s. cannot be read"):
        table = learn.predict_df(Path("in"))
    for name, cause in causes.items():
        assert re.search(f"{re.escape(name)}.*{cause}", table.error[name]) and pd.isna(table.prediction[name])
    alone = learn.predict_df(read_document("in/good.pdf"))
    assert_frame_equal(table.loc[["good.pdf"], alone.columns].reset_index(drop=True), alone, check_dtype=False)
    with pytest.raises(ValueError, match="OCR"):
        learn.predict_df(Path("in/scan.pdf"))
    with pytest.warns(UserWarning, match="on page 2 of"):
        assert read_document("in/partly.pdf", allow_scans=True).count("\f") == 2


def test_every_door_takes_a_path(arch):
    learn, paths = (
        make_quick_learner(arch),
        [write_pdf("a.pdf", [words(30), "red"]), write_docx("b.docx", ["green", "w1"])],
    )
    texts = list(map(read_document, paths))
    assert_frame_equal(learn.predict_df(paths), learn.predict_df(texts))
    assert_frame_equal(learn.predict_df(pd.DataFrame({"text": paths})), learn.predict_df(texts))
    assert learn.predict(paths[1])[2].tolist() == learn.predict(texts[1])[2].tolist()
    explanation = learn.explain(write_pdf("c.pdf", [words(28), words(14)]))
    assert explanation.chunks.sort_index().page.tolist() == [1, 1, 2] and "page " in explanation._repr_html_()
    assert "page " in repr(explanation) and "page" not in learn.explain("red").chunks
    assert learn.evidence_df(paths).document.tolist() == ["a.pdf", "b.docx"]


def test_before_training_all_bad_files_are_reported_at_once(arch):
    causes = write_bad_files("in/red")
    Path("in/green").mkdir()
    for name in ("red/a", "green/b"):
        write_docx(f"in/{name}.docx", [name])
    options = {"arch": arch, "max_chars": 5000, "valid_pct": 0}
    with pytest.raises(ValueError) as error, pytest.warns(UserWarning, match="Skipped 1 file"):
        ChunkedTextDataLoaders.from_folder("in", **options)
    assert [name for name in causes if name not in str(error.value)] == ["~$lease.docx"]
    with pytest.warns(UserWarning):
        assert len(ChunkedTextDataLoaders.from_folder("in", skip_bad=True, **options).train_ds) == 2


def test_names_match_as_people_write_them(arch):
    files = ["Cafe\u0301.txt", "2026/lease.v2.txt", "1001.txt", "deep/er/NDA.txt", "Case.txt", "case.txt", "spare.md"]
    for name in files:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).write_text(f"{name} {words(20)}")
    names = ["CAFÉ.TXT", "2026\\Lease.v2", 1001, " nda ", str(Path("in/Case.txt").absolute()), "./case.txt"]
    df = pd.DataFrame({"File": names, "label": ["a", "b"] * 3})
    df.to_excel("labels.xlsx", index=False)
    for table, column in ((df, "File"), ("labels.xlsx", "file")):
        with pytest.warns(UserWarning, match="1 file.s. in in have no row.*\n- spare.md"):
            rows = ChunkedTextDataLoaders.from_files(table, "in", column, arch=arch, valid_pct=0).train_ds.items
        assert rows.text.to_dict() == {name: f"{name} {words(20)}" for name in files[:6]}
        assert rows.label.to_dict() == dict(zip(files, df.label, strict=False))


def test_rows_without_a_file_are_listed_and_no_name_leads_out(arch):
    Path("in").mkdir()
    for name in ("secret.txt", "in/a.txt", "in/a.md", "in/b.txt", "in/bad.pdf"):
        Path(name).write_text(f"red {'w1' * ('b' in name)}")
    Path("in/link.txt").symlink_to("../secret.txt")
    faults = {"a": "ambiguous", "gone": "no file", "../secret.txt": "leads out", "..\\secret": "leads out"}
    faults |= {str(Path("secret.txt").absolute()): "leads out", "link": "leads out", "": "missing", "bad": "damaged"}
    df = pd.DataFrame({"file": [*faults, "a.txt", "b"], "label": [0, 1] * 5})
    with pytest.raises(ValueError) as error, pytest.warns(UserWarning):
        ChunkedTextDataLoaders.from_files(df, "in", arch=arch)
    assert all(cause in line for cause, line in zip(faults.values(), str(error.value).splitlines()[1:], strict=True))
    with pytest.warns(UserWarning):
        dls = ChunkedTextDataLoaders.from_files(df, "in", arch=arch, skip_bad=True, valid_pct=0)
    assert sorted(dls.train_ds.items.index) == ["a.txt", "b.txt"]


def test_many_files_are_read_in_order_by_other_processes_which_may_crash(monkeypatch):
    paths = [write_pdf(f"{i}.pdf", [f"file {i}"]) for i in range(20)]
    shutil.copy(write_pdf("cover.pdf", [[SCAN, "Cover"], "file 3"]), paths[3])
    with pytest.warns(UserWarning, match="3.pdf has a scan.* on page 1"):
        texts = list(many_documents.read_each(paths, allow_scans=True))
    assert [text[-2:].strip() for text in texts] == list(map(str, range(20)))
    with pytest.raises(ValueError, match="page 1 of 2.*allow_scans"):
        read_document(paths[3])

    def crash_on_one(reading, encoding, only_plain=False):
        if not only_plain:
            return os._exit(1) if reading.path.stem == "7" else ((reading.path, os.getpid()), [])

    monkeypatch.setattr(documents, "_read_file", crash_on_one)
    found = list(many_documents.read_each(paths))
    assert "7.pdf made its reader crash" in str(found.pop(7)) and [path for path, _ in found] == paths[:7] + paths[8:]
    assert os.getpid() not in {pid for _, pid in found}


def test_no_picture_passes_for_a_page_that_was_read(arch):
    stamped, learn = write_pdf("stamped.pdf", ["red green blue", [SCAN, "Page 2"]]), make_quick_learner(arch)
    with pytest.raises(ValueError, match="page 2 of 2.*allow_scans"):
        learn.predict_df(stamped)
    with pytest.warns(UserWarning, match="on page 2 of"):
        assert learn.predict_df(stamped, allow_scans=True).n_tokens[0] > 0
    Path("scan.html").write_text("<IMG src=page.png>")
    with pytest.raises(ValueError, match="OCR"):
        read_document("scan.html")
    Image.new("L", (40, 56)).save("page.png")
    (document := docx.Document()).add_paragraph("red")
    for width in (1_000_000, 6_000_000):
        document.add_picture("page.png", width)
    document.save("scan.docx")
    with pytest.raises(ValueError, match="has 1 picture.*allow_scans"):
        read_document("scan.docx")
    with pytest.warns(UserWarning, match="has 1 picture"):
        assert read_document("scan.docx", allow_scans=True) == "red"


def read_in_a_worker(paths):
    return list(many_documents.read_each(paths))


def test_many_files_are_read_in_a_daemonic_worker():
    paths = [write_pdf(f"{i}.pdf", [f"file {i}"]).absolute() for i in range(20)]
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.apply(read_in_a_worker, [paths]) == [f"file {i}" for i in range(20)]
