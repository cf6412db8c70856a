"""PDF and Word files that the tests make, and made-up contracts to put in them."""

import random
from pathlib import Path

import docx
import pandas as pd
from fpdf import FPDF
from PIL import Image

SCAN = object()
CLAUSES = {
    "lease": "The tenant shall pay the monthly rent to the landlord.",
    "loan": "The borrower shall repay the principal with interest.",
}
BOILERPLATE = [
    "This agreement binds both parties and their successors.",
    "All notices must be given in writing.",
    "No waiver is valid unless it is signed.",
    "Each party bears its own costs.",
    "The headings are only for convenience.",
    "This document may be signed in counterparts.",
    "Time is of the essence in all matters.",
]


def write_pdf(path, pages, password=None):
    pdf = FPDF()
    if password:
        pdf.set_encryption(owner_password=password, user_password=password)
    pdf.set_font("Helvetica", size=11)
    for page in pages:
        pdf.add_page()
        for part in page if isinstance(page, list) else [page]:
            pdf.image(Image.new("L", (40, 56), 200), 0, 0, 210, 297) if part is SCAN else pdf.multi_cell(0, 6, part)
    pdf.output(str(path))
    return Path(path)


def write_docx(path, pages):
    document = docx.Document()
    for number, page in enumerate(pages):
        if number:
            document.add_page_break()
        document.add_paragraph(page)
    document.save(str(path))
    return Path(path)


def contract(label, seed):
    """Three pages, and the number of the one that has the clause."""
    rng = random.Random(seed)
    pages, number = [rng.choices(BOILERPLATE, k=6) for _ in range(3)], rng.randrange(3)
    pages[number].insert(rng.randrange(7), CLAUSES[label])
    return [" ".join(page) for page in pages], number + 1


def write_contracts(folder, n, first=0):
    Path(folder).mkdir(exist_ok=True)
    rows = []
    for i in range(first, first + n):
        label, name = list(CLAUSES)[i % 2], f"c{i:03}.{['pdf', 'docx', 'txt'][i % 3]}"
        pages, page = contract(label, i)
        write = [write_pdf, write_docx, lambda path, pages: path.write_text("\f".join(pages))][i % 3]
        write(Path(folder, name), pages)
        rows.append({"file": name, "label": label, "page": page})
    return pd.DataFrame(rows)
