"""The folder that people really have: each format gives the text that its reader sees."""

import io
import re
import shutil
import subprocess
import sys
import zipfile
from email.message import EmailMessage
from pathlib import Path

import docx
import pandas as pd
import pypdfium2
import pytest
from docx.enum.style import WD_STYLE_TYPE
from fpdf import FPDF
from helpers import make_quick_learner
from office import compound_file, write_docx, write_pdf
from openpyxl import Workbook
from test_cli import longdoc

from longdoc_fastai import ChunkedTextDataLoaders, read_document

SAMPLES = Path(__file__).with_name("samples")
LEASE = [
    "The tenant shall pay the rent on the first day of every month.",
    "The landlord shall keep the roof and the boiler in good repair.",
    "Either party may end this lease by giving ninety days of notice.",
    "The deposit will be returned within three weeks after the keys.",
]


def in_one_line(path):
    return " ".join(read_document(path).split())


def skip_without_its_extra(name):
    if name.endswith(".doc"):
        pytest.importorskip("office_oxide")


def repacked(source, path, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return Path(path)


@pytest.mark.parametrize(
    "name", ["lease.doc", "lease.odt", "lease.rtf", "null-link.docx", "filled-form.pdf", "mail.eml"]
)
def test_a_sample_reads_right_whatever_it_is_called(name):
    skip_without_its_extra(name)
    assert " ".join(LEASE) in in_one_line(SAMPLES / name)
    for other in ("download", "a.doc", "A.DOCX")[: 1 if name.endswith("eml") else 3]:
        assert read_document(shutil.copy(SAMPLES / name, other)) == read_document(SAMPLES / name)


def test_forms_have_their_entries():
    assert all(entry in read_document(SAMPLES / "filled-form.pdf") for entry in ("Marisol Okonkwo", "48 Juniper Quay"))
    assert in_one_line(SAMPLES / "check-boxes.docx") == "Pets allowed: [x] Smoking allowed: [ ] Governing law: Vermont"
    with pytest.raises(ValueError, match="XFA"):
        read_document(SAMPLES / "xfa-form.pdf")
    (pdf := FPDF()).add_page()
    pdf.set_font("Helvetica")
    pdf.text(20, 20, "Name of tenant:")
    pdf.free_text_annotation("Typed on the page", 60, 16, 90, 10)
    pdf.output("typed.pdf")
    assert "Typed on the page" in read_document("typed.pdf")


@pytest.mark.parametrize("name", ["altchunk-docx.docx", "altchunk-html.docx"])
def test_an_embedded_part_stands_in_its_place(name):
    assert read_document(SAMPLES / name) == "\n\n".join(LEASE[:3])


def test_a_portfolio_has_its_documents_and_a_hybrid_form_its_entries():
    (pdf := FPDF()).add_page()
    pdf.embed_file(write_pdf("lease.pdf", LEASE[:1]))
    pdf.output("portfolio.pdf")
    assert read_document("portfolio.pdf") == f"\f{LEASE[0]}"
    form = (SAMPLES / "filled-form.pdf").read_bytes()
    Path("hybrid.pdf").write_bytes(form.replace(b"/Fields", b"/XFA[]/Fields", 1))
    assert pypdfium2.PdfDocument("hybrid.pdf").get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FOREGROUND
    assert "Marisol Okonkwo" in read_document("hybrid.pdf")


@pytest.mark.filterwarnings("ignore:A file is not UTF-8")
@pytest.mark.parametrize("declared, real", [("us-ascii", "utf-8"), ("iso-8859-1", "cp1252"), ("unknown-8bit", "utf-8")])
def test_mail_with_the_wrong_charset(declared, real):
    text = "The “café” costs €9."
    Path("a.eml").write_bytes(f"Content-Type: text/plain; charset={declared}\n\n{text}".encode(real))
    assert read_document("a.eml") == text


def test_the_other_flavours_of_word():
    def as_strict(name, content):
        content = content.replace(
            b"schemas.openxmlformats.org/wordprocessingml/2006", b"purl.oclc.org/ooxml/wordprocessingml"
        )
        content = content.replace(
            b"schemas.openxmlformats.org/officeDocument/2006", b"purl.oclc.org/ooxml/officeDocument"
        )
        return content.replace(b"wordprocessingml.document.main", b"wordprocessingml.template.main")

    plain = write_docx("a.docx", LEASE[:2])
    assert read_document(repacked(plain, "strict.dotx", as_strict)) == read_document(plain)
    body = zipfile.ZipFile(plain).read("word/document.xml").partition(b"?>")[2]
    part = b'<p:part p:name="/word/document.xml"><p:xmlData>%s</p:xmlData></p:part>' % body
    Path("flat.xml").write_bytes(b'<p:package xmlns:p="package">%s</p:package>' % part)
    Path("2003.xml").write_bytes(body.replace(b"w:document", b"w:wordDocument"))
    assert read_document("flat.xml") == read_document("2003.xml") == read_document(plain)


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
@pytest.mark.parametrize("form", ["doc", "rtf", "odt", "docx"])
def test_as_libreoffice_saves_it(form):
    skip_without_its_extra(f".{form}")
    (document := docx.Document()).sections[0].header.add_paragraph("Confidential")
    document.add_paragraph("Café in Łódź, C:\\vault.").add_run("Hidden").font.hidden = True
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ["Rent", "900"], strict=True):
        cell.text = text
    document.styles.add_style("Note", WD_STYLE_TYPE.PARAGRAPH).font.hidden = True
    document.add_paragraph("Drafting", "Note")
    document.add_page_break()
    document.add_paragraph("Keys")
    document.save("a.docx")
    profile = f"-env:UserInstallation={Path('profile').absolute().as_uri()}"
    subprocess.run(["soffice", profile, "--headless", "--convert-to", form, "--outdir", "out", "a.docx"], check=True)
    text = read_document(next(Path("out").iterdir()))
    expected = ["Confidential", "Café", "in", "Łódź,", "C:\\vault.", "Rent", "900", "Keys"]
    assert [word for word in text.split() if (word, form) != ("Drafting", "doc")] == expected and "Rent\t900" in text
    assert form == "doc" or text.split("\f")[1].split()[0] == "Keys"


def mail(*attachments, html=None):
    message = EmailMessage()
    message["Subject"] = "Café"
    message.set_content("See below.", charset="cp1252")
    if html:
        message.add_alternative(html, subtype="html")
    for name, content in attachments:
        kind = {} if isinstance(content, EmailMessage) else {"maintype": "application", "subtype": "octet-stream"}
        message.add_attachment(content, filename=name, **kind)
    return message


def test_mail_has_its_attachments_in_order_and_names_those_that_it_lacks():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.write(write_docx("b.docx", ["Packed"]))
    parts = [("a.pdf", write_pdf("a.pdf", ["One", "Two"]).read_bytes()), ("b.zip", packed.getvalue())]
    parts += [("earlier.eml", mail()), ("rents.xlsx", b"PK")]
    Path("a.eml").write_bytes(content := mail(*parts, html="<p>The whole <b>text</b> is here.</p>").as_bytes())
    with pytest.warns(UserWarning, match="rents.xlsx"):
        assert read_document("a.eml") == "Café\n\nThe whole text is here.\fOne\fTwo\fPacked\fCafé\n\nSee below."
    Path("cut.eml").write_bytes(content[:-300])
    Path("bad.eml").write_bytes(mail(("lease.pdf", b"%PDF-1.7")).as_bytes())
    for name, cause in {"cut.eml": "cut short", "bad.eml": "lease.pdf is damaged"}.items():
        with pytest.raises(ValueError, match=cause):
            read_document(name)


def test_outlook_mail():
    def item(header, texts, more=b""):
        table = b"".join((tag << 16 | 0x1F).to_bytes(4, "little") + bytes(12) for tag in texts)
        streams = {f"__substg1.0_{tag:04X}001F": text.encode("utf-16-le") for tag, text in texts.items()}
        return streams | {"__properties_version1.0": bytes(header) + table + more}

    by_value = b"\3\0\5\x37" + bytes(4) + (1).to_bytes(8, "little") + b"\2\1\1\x37" + bytes(12)
    attachment = item(8, {0x3707: "lease.rtf"}, by_value) | {
        "__substg1.0_37010102": (SAMPLES / "lease.rtf").read_bytes()
    }
    message = item(32, {0x37: "Café", 0x1000: "It is\r\nsigned."}) | {"__attach_version1.0_#00000000": attachment}
    Path("a.msg").write_bytes(compound_file(message))
    assert read_document("a.msg") == f"Café\n\nIt is\nsigned.\f{read_document(SAMPLES / 'lease.rtf')}"


def test_every_file_of_a_folder_gets_an_answer_or_an_error(arch):
    (learn := make_quick_learner(arch)).save_pretrained("model")
    Path("in").mkdir()
    files = {"plain": b"red w1", "a.xml": b"<a><b>red</b><b>w1</b></a>", "labels.csv": b"a,b", "cut.zip": b"PK\3\4"}
    for name, content in (files | {"program.exe": bytes(range(256)) * 9}).items():
        Path("in", name).write_bytes(content)
    with zipfile.ZipFile("in/batch.zip", "w") as archive:
        archive.write(write_pdf("a.pdf", ["red w1"]), "2026/a.pdf")
        for name in ("../b.txt", "inner.zip", "__MACOSX/._a.pdf"):
            archive.writestr(name, "red w1")
    longdoc("predict", "model", "in", "--out", "out.csv", fails=True)
    table = pd.read_csv("out.csv", index_col="file")
    assert table.n_tokens.dropna().to_dict() == dict.fromkeys(
        ["a.xml", "batch.zip/2026/a.pdf", "batch.zip/b.txt", "plain"], 2
    )
    assert table.error.dropna().index.tolist() == ["batch.zip/inner.zip", "cut.zip", "labels.csv", "program.exe"]
    with pytest.warns(UserWarning, match="inner.zip"):
        assert learn.predict_df(Path("in/batch.zip")).index.tolist() == ["2026/a.pdf", "b.txt", "inner.zip"]


def test_an_archive_is_a_folder_to_train_on(arch):
    for number, label in enumerate(["red", "green"] * 2):
        Path("leases", label).mkdir(parents=True, exist_ok=True)
        write_docx(f"leases/{label}/{number}.docx", [f"{label} w{number}"])
    shutil.make_archive("leases", "zip", base_dir="leases")
    options = {"arch": arch, "valid_pct": 0}
    packed, plain = (
        ChunkedTextDataLoaders.from_folder(name, **options).train_ds.items for name in ("leases.zip", "leases")
    )
    assert packed.equals(plain)
    table = pd.DataFrame({"file": ["0", "1.docx"], "label": ["a", "b"]})
    with pytest.warns(UserWarning, match="no row"):
        rows = ChunkedTextDataLoaders.from_files(table, "leases.zip", **options).train_ds.items
    assert rows.text.tolist() == ["red w0", "green w1"]


def with_body(content):
    def change(name, old):
        return re.sub(rb"<w:body>", lambda found: found[0] + content, old) if name == "word/document.xml" else old

    return lambda path: repacked(write_docx("plain.docx", ["red"]), path, change)


def workbook_with(part, old, new):
    def write(path):
        book = Workbook()
        book.active.append(["text", "label"]), book.active.append(["red", "a"])
        book.save("plain.xlsx")
        repacked(
            "plain.xlsx", path, lambda name, content: content.replace(old, new + old, 1) if part in name else content
        )

    return write


def nested_mail(path):
    message = mail()
    for _ in range(8):
        message = mail(("earlier.eml", message))
    Path(path).write_bytes(message.as_bytes())


def huge_archive(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("a.txt", "w") as file:
        for _ in range(400):
            file.write(b" " * 2**20)


def huge_picture(path):
    from PIL import Image

    Image.new("1", (12_000, 12_000)).save(path)


def bombs():
    runs = b"".join(b"<r><t>%d</t></r>" % number for number in range(1000)) * 3000
    paragraphs = b"<text:p/>" * 9_000_000
    return {
        "paragraphs.docx": with_body(b"<w:p/>" * 20_000_000),
        "runs.xlsx": workbook_with(
            "sheet1", b"</sheetData>", b'<row r="3"><c t="inlineStr"><is>' + runs + b"</is></c></row>"
        ),
        "cells.xlsx": workbook_with("sheet1", b"</sheetData>", b"<row>" + b"<c/>" * 20_000_000 + b"</row>"),
        "styles.xlsx": workbook_with("styles", b"</cellXfs>", b"<xf/>" * 20_000_000),
        "a.odt": lambda path: repacked(
            SAMPLES / "lease.odt", path, lambda _, old: old.replace(b"</office:text>", paragraphs + b"</office:text>")
        ),
        "a.rtf": lambda path: Path(path).write_bytes(rb"{\rtf1 " + rb"\par" * 5_000_000 + b"}"),
        "a.xml": lambda path: Path(path).write_bytes(b"<a>" + b"<b/>" * 5_000_000 + b"</a>"),
        "parts.eml": lambda path: Path(path).write_bytes(
            b"Content-Type: multipart/mixed; boundary=b\n" + b"\n--b\n" * 10**6
        ),
        "nested.eml": nested_mail,
        "a.zip": huge_archive,
        "a.png": huge_picture,
    }


UNDER_A_CAP = """
import resource, sys
from pathlib import Path
import anydoc, PIL.Image, psutil
from longdoc_fastai.io import reading
from longdoc_fastai.io.documents import read_document
from longdoc_fastai.io.folders import documents_in
from longdoc_fastai.io.tables import Table, read_table
reading.has_ocr, reading.read_pages = lambda: True, lambda pages, n_pages: [page and "" for page in pages]
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 300 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
for path in map(Path, sys.argv[1:]):
    try:
        readers = {".xlsx": lambda path: read_table(Table(path, ["text"])), ".zip": documents_in}
        readers.get(path.suffix, read_document)(path)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="cannot apply: the cap is Linux's")
def test_a_file_past_the_limits_is_refused_under_a_cap_on_memory():
    files = bombs()
    for name, write in files.items():
        write(name)
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *files], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for name, error in zip(files, run.stdout.splitlines(), strict=True):
        assert name in error and re.search("limit|Save them one by one|Unpack it|Scale it down", error), error


def test_each_section_break_starts_a_page_unless_the_next_section_goes_on():
    def section(kind):
        return b'<w:p><w:pPr><w:sectPr><w:type w:val="%s"/></w:sectPr></w:pPr><w:r><w:t>a</w:t></w:r></w:p>' % kind

    path = with_body((section(b"nextPage") + section(b"continuous")) * 10_000)("a.docx")
    assert read_document(path).replace("\n", "") == "aa\f" * 10_000 + "red"
