"""Reading and writing bags, without ROS.

`reader` opens a rosbag2 directory or a single file, through one `Storage` class per format: MCAP, SQLite
and ROS 1. `writer` writes rosbag2 directories, and `recorder` splits a message stream into one per episode.
"""
