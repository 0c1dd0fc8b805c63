"""Showing, on a small copy of a job, that the layout and faults change nothing."""
