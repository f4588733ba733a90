"""Conversion of timestamped messages to fixed-rate rows, by one sampler for logs and for live topics.

`config` holds the stored rules, `sampler` and `sampler_kernel` apply them, and `live_sampler` adds decoding
and a row buffer. `timing` estimates message rates, and `publisher_conflicts` detects duplicate publishers.
"""
