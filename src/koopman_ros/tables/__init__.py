"""Reading text, Parquet, HDF5, NPZ, NPY, MAT and ULog files as named columns with timestamps.

`table.read_tables` is the entry point. A `*_reader` module loads one format, `column_grouping` and
`array_grouping` split its contents into episodes, and `clock_detection` and `timestamps` time its rows.
"""
