"""PDF and Word files that the tests make, and made-up contracts to put in them."""

import random
import struct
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


def compound_file(streams):
    """The container of Word 97 and Outlook, for a nested dict of up to 50 KB in streams of under 4 KB."""
    end, free, entries, small, chain = 2**32 - 2, 2**32 - 1, [], b"", []

    def add(name, content, kind):
        nonlocal small
        entries.append(entry := {"name": name, "kind": kind, "next": free, "child": free, "start": end, "size": 0})
        if isinstance(content, dict):
            link, holder = "child", entry
            for own in sorted(content, key=lambda own: (len(own), own.upper())):
                holder[link] = len(entries)
                link, holder = "next", add(own, content[own], 1 if isinstance(content[own], dict) else 2)
        else:
            n_sectors = -(-len(content) // 64)
            entry.update(start=len(chain), size=len(content))
            chain.extend([*range(len(chain) + 1, len(chain) + n_sectors), end])
            small += content.ljust(64 * n_sectors, b"\0")
        return entry

    add("Root Entry", streams, 5).update(start=1, size=len(small))
    listing = b""
    for one in entries:
        name = one["name"].encode("utf-16-le")
        facts = len(name) + 2, one["kind"], 1, free, one["next"], one["child"], one["start"], one["size"]
        listing += struct.pack("<64sHBBIII36xIQ", name, *facts)
    table, starts, body = [free - 2], [], b""
    for part in (small, struct.pack(f"<{len(chain)}I", *chain), listing):
        n_sectors = -(-len(part) // 512)
        starts.append(len(table))
        table += [*range(len(table) + 1, len(table) + n_sectors), end]
        body += part.ljust(512 * n_sectors, b"\0")
    facts = 62, 3, 0xFFFE, 9, 6, 1, starts[2], 0, 4096, starts[1], starts[2] - starts[1], end, 0, 0
    header = struct.pack("<8s16x5H10x9I", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", *facts).ljust(512, b"\xff")
    return header + struct.pack(f"<{len(table)}I", *table).ljust(512, b"\xff") + body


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
