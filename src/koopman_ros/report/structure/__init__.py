"""The report of `koopman simulate structure --report`, which compares controllers of the building.

`metrics` computes its numbers, `figures` plots them, and `comparison` runs the cases and writes the files.
"""
