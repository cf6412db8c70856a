"""The folder that people really have: each format gives the text that its reader sees."""

import base64
import io
import pickle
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
import xlsxwriter
from docx.enum.style import WD_STYLE_TYPE
from fpdf import FPDF
from helpers import SAVED, TINY_BERT, make_quick_learner
from office import compound_file, write_docx, write_pdf
from openpyxl import Workbook
from test_cli import longdoc

from longdoc_fastai import ChunkedTextDataLoaders, load_learner, load_longdoc, read_document, strip_html
from longdoc_fastai.io.documents import read_each
from longdoc_fastai.io.tables import read_table
from longdoc_fastai.storage.folder import CLEANERS
from longdoc_fastai.text.inputs import Table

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
    assert "tenant: Marisol Okonkwo\nAddress of premises: 48 Juniper Quay\n" in read_document(
        SAMPLES / "filled-form.pdf"
    )
    for name, boxes in {"pets": ("[x]", "[ ]"), "smoking": ("[ ]", "[x]")}.items():
        expected = "Pets are allowed: {}\nSmoking is allowed: {}\nSigned by both.".format(*boxes)
        assert read_document(SAMPLES / f"ticked-{name}.pdf") == expected
    assert {in_one_line(SAMPLES / f"ticked.{form}") for form in ("odt", "rtf", "html")} == {"Pets allowed: [x]"}
    assert in_one_line(SAMPLES / "check-boxes.docx") == "Pets allowed: [x] Smoking allowed: [ ] Governing law: Vermont"
    with pytest.raises(ValueError, match="XFA"):
        read_document(SAMPLES / "xfa-form.pdf")
    (pdf := FPDF()).add_page()
    pdf.set_font("Helvetica")
    pdf.text(20, 20, "Name of tenant:")
    pdf.free_text_annotation("Typed on the page", 60, 16, 90, 10)
    pdf.output("typed.pdf")
    assert read_document("typed.pdf") == "Name of tenant: Typed on the page"


def converted(file, form):
    profile = f"-env:UserInstallation={Path('profile').absolute().as_uri()}"
    subprocess.run(["soffice", profile, "--headless", "--convert-to", form, "--outdir", "out", file], check=True)
    return Path("out", Path(file).name).with_suffix(f".{form.partition(':')[0]}")


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
@pytest.mark.parametrize("form", ["doc", "rtf", "odt", "pdf"])
def test_forms_and_strikes_as_libreoffice_saves_them(form):
    skip_without_its_extra(f".{form}")
    assert in_one_line(converted(SAMPLES / "struck.docx", form)) == "The tenant may keep pets."
    if form in ("doc", "rtf"):  # LibreOffice leaves the states out of an RTF
        with pytest.raises(ValueError, match="is a form"):
            read_document(converted(SAMPLES / "check-boxes.docx", form))
    elif form == "odt":
        assert in_one_line(converted(SAMPLES / "check-boxes.docx", form)) == in_one_line(SAMPLES / "check-boxes.docx")
        page = "<form><input type=checkbox checked> Pets <input type=checkbox> Smoking<p>Name: <input value=Ann></form>"
        Path("a.html").write_text(page)
        saved = converted("a.html", "odt:writer8")
        assert in_one_line(saved) == in_one_line("a.html") == "[x] Pets [ ] Smoking Name: Ann"


def test_struck_text_is_left_out_and_underlined_text_is_not():
    (pdf := FPDF()).add_page()
    for style, text in {"U": "The tenant may ", "S": "not ", "": "keep "}.items():
        pdf.set_font("Helvetica", style)
        pdf.write(text=text)
    left, top = pdf.x * pdf.k, pdf.h_pt - pdf.y * pdf.k
    pdf.write(text="many ")
    right, bottom = pdf.x * pdf.k + 2, top - 12
    pdf.add_text_markup_annotation("StrikeOut", "", [left + 2, top, right, top, left + 2, bottom, right, bottom])
    pdf.write(text="pets.")
    pdf.output("a.pdf")
    Path("a.md").write_text("The tenant may ~~not~~ keep pets.")
    Path("a.eml").write_bytes(mail(html="<s>Not</s> Pets").as_bytes())
    (document := docx.Document()).styles.add_style("Gone", WD_STYLE_TYPE.CHARACTER).font.double_strike = True
    document.styles.add_style("Old", WD_STYLE_TYPE.CHARACTER).base_style = document.styles["Gone"]
    (paragraph := document.add_paragraph("The tenant may ")).add_run("not ", "Old")
    paragraph.add_run("keep pets.", "Old").font.double_strike = False
    document.save("a.docx")
    files = ["a.pdf", "a.md", "a.docx", *SAMPLES.glob("struck.*")]
    assert list(map(in_one_line, files)) == ["The tenant may keep pets."] * 6 and in_one_line("a.eml") == "Café Pets"
    with xlsxwriter.Workbook("a.xlsx") as book:
        (sheet := book.add_worksheet()).write(0, 0, "text")
        sheet.write_rich_string(1, 0, "may ", book.add_format({"font_strikeout": True}), "not ", "keep")
    assert read_table(Table(Path("a.xlsx"), ["text"])).text.tolist() == ["may keep"]


def test_typed_boxes_and_html_forms_count_for_a_new_model_and_change_no_stored_one():
    texts = ["☒ pets", "☐ pets", "<s>no</s> pets <input type=checkbox>"]
    learn = make_quick_learner(TINY_BERT, data={"clean": strip_html})
    learn.save_pretrained("model"), learn.export()
    for one in (learn, load_longdoc("model"), load_learner("export.pkl")):
        found = [one.chunker.tokenizer.decode(one.chunker.cut(text).ids) for text in texts]
        assert found == ["[ x ] pets", "[ ] pets", "pets [ ]"]
    assert learn.explain("☒ a ☐ b").chunks.end.tolist() == [7]
    earlier = load_longdoc(SAVED / "format-3").chunker
    assert earlier.cut(texts[0]).ids.tolist() == earlier.cut(texts[1]).ids.tolist()
    assert pickle.loads(b"clongdoc_fastai.text.html\nstrip_html\n.")(texts[2]) == "no pets"
    assert CLEANERS["strip_html"](texts[2]) == "no pets"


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


@pytest.mark.filterwarnings("ignore:.* is not UTF-8")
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
    text = read_document(converted("a.docx", form))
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


def part(kind, body, *headers):
    return "\n".join([f"Content-Type: {kind}", *headers, "", body])


def multipart(kind, *parts):
    return part(f"multipart/{kind}; boundary={kind}", "".join(f"--{kind}\n{one}\n" for one in parts) + f"--{kind}--\n")


def in_base64(text, encoding="utf-8"):
    return base64.b64encode(text.encode(encoding)).decode(), "Content-Transfer-Encoding: base64"


RENT, SIGNATURE = part("text/plain", "Rent"), part("application/pkcs7-signature; name=smime.p7s", "AAAA")
NESTED = {
    "signed": multipart("signed", multipart("related", part("text/html", "<p>Rent")), SIGNATURE),
    "digest": multipart("digest", f"\n{RENT}"),
    "forwarded in base64": multipart("mixed", part("message/rfc822", *in_base64(RENT))),
    "global": multipart("mixed", part("message/global", RENT)),
    "from a Mac": multipart("appledouble", part("application/applefile; name=a.pdf", "AAAA"), RENT),
    "named text": multipart(
        "mixed", part("text/plain; charset=utf-16-be; name=a.txt", *in_base64("Rent", "utf-16-be"))
    ),
    "unnamed document": multipart("mixed", part("application/rtf", r"{\rtf1 Rent}")),
    "uuencoded": part("text/plain", "begin 644 a.txt\n$4F5N=```\n`\nend\n"),
    "quoted": part("text/plain", "Re=\nnt", "Content-Transfer-Encoding: quoted-printable"),
}


@pytest.mark.parametrize("name", NESTED)
def test_mail_however_it_nests_and_encodes_its_parts(name):
    Path("a.eml").write_text(NESTED[name])
    assert in_one_line("a.eml") == "Rent"


@pytest.mark.parametrize(
    "content, cause",
    [
        (part("text/plain", "-----BEGIN PGP MESSAGE-----\nAAAA"), "encrypted"),
        (multipart("mixed", RENT, part("application/octet-stream; name=WINMAIL.DAT", "AAAA")), "winmail"),
        (multipart("mixed", RENT, part("application/octet-stream; name=smime.p7m", "AAAA")), "encrypted"),
        (part("message/partial; number=1", RENT), "several parts"),
        (part("text/plain", "UmVud", "Content-Transfer-Encoding: base64"), "cut short"),
    ],
)
def test_mail_that_hides_its_text_is_refused(content, cause):
    Path("a.eml").write_text(content)
    with pytest.raises(ValueError, match=cause):
        read_document("a.eml")


def test_a_mail_or_a_page_that_is_called_a_text():
    received = "Received: from somewhere\n\tby another\n" * 300
    letter = f"From: Ann\nMessage-ID: <1>\n{RENT}"
    mailbox = "\n\n".join([f"From ann Mon May  4 10:00:00 2026\n{NESTED['quoted']}"] * 2)
    page = "<!-- saved --><html><style>p {color: red}</style><p>Rent"
    cases = {received + NESTED["signed"]: "Rent", page: "Rent", letter: letter, mailbox: "Rent\fRent"}
    for content, expected in cases.items():
        Path("a.txt").write_text(content)
        assert read_document("a.txt") == expected
    Path("a.txt").write_text(page, "utf-16")
    assert read_document("a.txt") == "Rent"


def test_names_from_a_mac_and_the_files_in_a_code_page(arch):
    assert ChunkedTextDataLoaders.from_folder(SAMPLES / "mac-names.zip", arch=TINY_BERT).vocab == ["Kündigung", "Miete"]
    paths = [Path(f"{number}.txt") for number in range(13)]
    for path in paths:
        path.write_text("The “café” is open.", "cp1252")
    with pytest.warns(UserWarning) as caught:
        list(read_each(paths))
    assert len(caught) == 11 and all(
        any(f"{path} is not UTF-8" in str(one.message) for one in caught) for path in paths
    )


def test_outlook_mail():
    assert read_document(SAMPLES / "ansi.msg") == "Miete\n\nKündigung zum 1. März"
    with pytest.raises(ValueError, match="encrypted"):
        read_document(SAMPLES / "encrypted.msg")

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


def huge_archive(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("a.txt", "w") as file:
        for _ in range(400):
            file.write(b" " * 2**20)


def huge_picture(path):
    from PIL import Image

    Image.new("1", (13_000, 13_000)).save(path)


def inflating_pdf(path):
    (pdf := FPDF()).add_page()
    pdf._out(b" " * 400 * 2**20)
    pdf.output(path)


def bombs():
    runs = b"".join(b"<r><t>%d</t></r>" % number for number in range(10)) * 300_000
    paragraphs = b"<text:p/>" * 9_000_000
    return {
        "paragraphs.docx": with_body(b"<w:p/>" * 20_000_000),
        "runs.xlsx": workbook_with(
            "sheet1", b"</sheetData>", b'<row r="3"><c t="inlineStr"><is>' + runs + b"</is></c></row>"
        ),
        "styles.xlsx": workbook_with("styles", b"</cellXfs>", b"<xf/>" * 20_000_000),
        "a.odt": lambda path: repacked(
            SAMPLES / "lease.odt", path, lambda _, old: old.replace(b"</office:text>", paragraphs + b"</office:text>")
        ),
        "subject.eml": lambda path: Path(path).write_text("Subject: " + "=?utf-8?q?a?= " * 20_000 + "\n\nRent"),
        "a.pdf": inflating_pdf,
        "a.zip": huge_archive,
        "a.png": huge_picture,
    }


READ_EACH = """
import sys
from pathlib import Path
from longdoc_fastai.io import documents
from longdoc_fastai.io.documents import files_in
from longdoc_fastai.text.inputs import Table
from longdoc_fastai.io.tables import read_table
documents.has_ocr = lambda: True
readers = {".xlsx": lambda path: read_table(Table(path, ["text"])), ".zip": files_in}
for path in map(Path, sys.argv[1:]):
    try:
        print(readers.get(path.suffix, documents.read_document)(path))
    except ValueError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_file_that_inflates_is_refused_and_the_next_is_read():
    files = bombs()
    for name, write in files.items():
        write(name)
    command = [sys.executable, "-c", READ_EACH, *files, SAMPLES / "struck.docx"]
    *errors, text = subprocess.check_output(command, text=True).splitlines()
    for name, error in zip(files, errors, strict=True):
        assert name in error and re.search(r"limit of [23]\d\d MB|Unpack it", error), error
    assert text == "The tenant may keep pets."


def test_each_section_break_starts_a_page_unless_the_next_section_goes_on():
    def section(kind):
        return b'<w:p><w:pPr><w:sectPr><w:type w:val="%s"/></w:sectPr></w:pPr><w:r><w:t>a</w:t></w:r></w:p>' % kind

    path = with_body((section(b"nextPage") + section(b"continuous")) * 10_000)("a.docx")
    assert read_document(path).replace("\n", "") == "aa\f" * 10_000 + "red"
