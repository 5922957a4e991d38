"""Gives every value a layout, and puts a reshard wherever two disagree."""
