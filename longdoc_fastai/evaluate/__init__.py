"""Metrics, reports, explanations as pages, and memory sweeps."""
