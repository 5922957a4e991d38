"""Runs programs: the executor, communication, and starting ranks."""
