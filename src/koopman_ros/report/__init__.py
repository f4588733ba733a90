"""Offline evaluation of a model: metrics, figures, the HTML report and prediction files.

`metrics.evaluate` and `page.save_report` are the entry points. Only the figure modules import matplotlib.
"""
