"""Serialised ROS messages, without ROS.

`definitions` finds and parses message definitions, and `layout` locates the numeric fields of a payload.
On top of them, `decoder` converts payloads to rows of numbers and `encoder` does the reverse.
"""
