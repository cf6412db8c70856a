"""What a person does to a workbook."""

import pandas as pd
from openpyxl import load_workbook


def answers_in(path):
    return pd.read_excel(path, "Answers", dtype=object, keep_default_na=False)


def edit(path, change, sheet="Answers"):
    """`change` gets each row as a dict, and gives the cells to type."""
    book = load_workbook(path)
    header, *rows = book[sheet].iter_rows()
    names = [cell.value for cell in header]
    for row in rows:
        cells = dict(zip(names, row, strict=True))
        for name, value in (change({name: cell.value for name, cell in cells.items()}) or {}).items():
            cells[name].value = value
    book.save(path)


def tick_all(path):
    edit(path, lambda row: {"checked": "x"})
