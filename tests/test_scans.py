"""Scans are read by OCR: only the pages that need it, once, and on this machine."""

import io
import os
import shutil
import socket
from pathlib import Path

import docx
import matplotlib
import numpy as np
import pandas as pd
import pypdfium2
import pytest
from fpdf import FPDF
from helpers import TINY_BERT, make_quick_learner
from PIL import Image
from test_cli import longdoc
from test_formats import LEASE, SAMPLES, in_one_line, mail

from longdoc_fastai import find_passages, read_document
from longdoc_fastai.io import scans as ocr

rapidocr, onnx = pytest.importorskip("rapidocr"), pytest.importorskip("onnx")


@pytest.fixture(autouse=True)
def with_ocr(monkeypatch):
    monkeypatch.delenv("LONGDOC_OCR")
    monkeypatch.setenv("LONGDOC_OCR_CACHE", str(Path("cache").absolute()))


def new_pdf(text):
    (pdf := FPDF()).add_page()
    pdf.set_font("Helvetica", size=14)
    pdf.multi_cell(0, 8, text)
    return pdf


def scan_of(text):
    return pypdfium2.PdfDocument(bytes(new_pdf(text).output()))[0].render(2, grayscale=True).to_pil()


def signed_lease(path="lease.pdf"):
    (pdf := new_pdf(LEASE[0])).add_page()
    pdf.image(scan_of(LEASE[3]), 0, 0, 210)
    pdf.output(path)
    return Path(path)


@pytest.mark.parametrize("name", ["scan.pdf", "stamped-scan.pdf"])
def test_a_sample_is_read_without_the_network_or_names_the_extra(name, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It has used the network."))
    monkeypatch.setattr(ocr._ENGINES, "call", lambda function, arguments, _: function(*arguments))
    assert in_one_line(SAMPLES / name).endswith(" ".join(LEASE))
    monkeypatch.setenv("LONGDOC_OCR", "off")
    with pytest.raises(ValueError, match=r"longdoc_fastai\[ocr\]"):
        read_document(SAMPLES / name)


def test_a_font_without_unicode_is_read_from_its_picture():
    (pdf := FPDF()).add_page()
    pdf.add_font("own", fname=Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
    pdf.set_font("own", size=14)
    pdf.multi_cell(0, 8, LEASE[0])
    Path("a.pdf").write_bytes(pdf.output().replace(b"/ToUnicode", b"/Unneeded_"))
    assert "tenant" not in pypdfium2.PdfDocument("a.pdf")[0].get_textpage().get_text_range()
    assert in_one_line("a.pdf") == LEASE[0]


def test_only_the_scanned_page_is_read_and_only_once_and_the_cache_shows_no_text(monkeypatch):
    calls, read = [], ocr._ENGINES.call
    monkeypatch.setattr(ocr._ENGINES, "call", lambda *given: calls.append(1) or read(*given))
    assert read_document(signed_lease()) == read_document("lease.pdf") == f"{LEASE[0]}\f{LEASE[3]}" and len(calls) == 1
    (entry,) = Path("cache").iterdir()
    assert b"deposit" not in entry.read_bytes()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert read_document("lease.pdf").endswith(LEASE[3]) and len(calls) == 2
    os.utime(unused := shutil.copy(entry, entry.with_name("0" * 64)), (0, 0))
    ocr._pruned.cache_clear()  # as in the next run
    assert read_document("lease.pdf") and not unused.exists() and entry.exists()


def test_answers_and_passages_say_which_pages_came_from_ocr():
    Path("in").mkdir()
    signed_lease("in/lease.pdf"), Path("in/plain.txt").write_text(LEASE[3])
    found = find_passages(Path("in"), {"deposit": "The deposit is returned."})
    assert found[found.passage.str.contains("deposit")].from_ocr.tolist() == [True, False]
    (learn := make_quick_learner(TINY_BERT)).save_pretrained("model")
    assert learn.predict_df(Path("in")).ocr_pages.tolist() == ["2", ""]
    longdoc("predict", "model", "in", "--out", "out.jsonl", "--evidence", "--top", 2)
    passages = pd.read_json("out.passages.jsonl", lines=True)
    assert pd.read_json("out.jsonl", lines=True, dtype=False).ocr_pages.tolist() == ["2", ""]
    assert (
        passages.from_ocr.tolist()
        == passages.passage.str.contains("deposit").where(passages.document == "lease.pdf", False).tolist()
    )


def test_pictures_as_scanners_and_phones_save_them():
    page = scan_of(LEASE[0])
    (turned := Image.Exif())[274] = 6
    page.rotate(90, expand=True).save("photo.jpg", exif=turned)
    page.rotate(180).save("upside-down.png")
    Image.merge("LA", [Image.new("L", page.size), Image.fromarray(255 - np.asarray(page))]).save("clear.png")
    for name in ("photo.jpg", "upside-down.png", "clear.png"):
        assert in_one_line(name) == LEASE[0], name


def test_the_pages_of_a_tiff_come_in_order_from_several_processes():
    first, *others = (scan_of(text).convert("1", dither=None) for text in LEASE)
    first.save("a.tif", save_all=True, append_images=others, compression="group4")
    assert (text := read_document("a.tif")) == "\f".join(LEASE) and text.ocr_pages == (1, 2, 3, 4)


def test_scans_in_a_word_file_and_in_mail(monkeypatch):
    scan_of(LEASE[1]).save(picture := io.BytesIO(), "PNG")
    Image.new("L", (120, 40)).save(logo := io.BytesIO(), "PNG")
    (document := docx.Document()).add_paragraph("Exhibit A")
    document.add_picture(logo), document.add_picture(picture, 4_000_000), document.add_paragraph("End")
    document.save("a.docx")
    Path("a.eml").write_bytes(mail(("logo.png", logo.getvalue()), ("page.png", picture.getvalue())).as_bytes())
    assert in_one_line("a.docx") == f"Exhibit A {LEASE[1]} End" and read_document("a.eml").ocr_pages == (2,)
    monkeypatch.setenv("LONGDOC_OCR", "off")
    for name in ("a.docx", "a.eml"):
        with pytest.raises(ValueError, match="needs OCR"):
            read_document(name)


RUSSIAN = "Арендатор обязуется ежемесячно вносить плату за жилое помещение.\n"


@pytest.mark.parametrize("text", [RUSSIAN * 6, RUSSIAN, "\n".join([*LEASE * 4, RUSSIAN])], ids=["six", "one", "mixed"])
def test_a_script_that_the_model_lacks_is_refused(text):
    (pdf := FPDF()).add_page()
    pdf.add_font("own", fname=Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
    pdf.set_font("own", size=14)
    pdf.multi_cell(0, 8, text)
    pypdfium2.PdfDocument(bytes(pdf.output()))[0].render(2).to_pil().save("a.png")
    with pytest.raises(ValueError, match="LONGDOC_OCR_MODEL"):
        read_document("a.png")


def test_another_model_needs_its_alphabet_and_arabic_is_put_in_reading_order(monkeypatch):
    model = onnx.load(max(Path(rapidocr.__file__).with_name("models").glob("*_rec_*.onnx")))
    (alphabet,) = (one for one in model.metadata_props if one.key == "character")
    alphabet.value = alphabet.value.translate(str.maketrans("tenant", "تعنانت"))
    onnx.save(model, "arabic.onnx")
    del model.metadata_props[:]
    onnx.save(model, "bare.onnx")
    scan_of("tenant ant").save("a.png")
    monkeypatch.setenv("LONGDOC_OCR_MODEL", "arabic.onnx")
    assert read_document("a.png") == "tenant ant".translate(str.maketrans("tenant", "تعنانت"))[::-1]
    monkeypatch.setenv("LONGDOC_OCR_MODEL", "bare.onnx")
    with pytest.raises(ValueError, match="no alphabet"):
        read_document("a.png")
