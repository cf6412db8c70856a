"""The labelling widget: what it asks, suggests and reports."""
