"""Data sets and their channels.

The modules here define `Dataset`, `ChannelSchema`, channel patterns and planned inputs. `resampling` converts
timestamped messages to fixed-rate rows, `screening` detects sensor faults, and `loading` reads logs.
"""
