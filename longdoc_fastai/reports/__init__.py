"""Figures, pages and the workbook."""
