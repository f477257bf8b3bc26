"""The functions of the Python API, one in each file. `entry_point.py` has what they all share."""
