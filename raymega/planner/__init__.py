"""Sizing a job before it runs."""
