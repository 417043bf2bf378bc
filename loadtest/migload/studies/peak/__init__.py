"""Layouts at the peaks of their traffic, however long it is."""
