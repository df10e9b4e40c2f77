"""Compiled programs: found by their arguments, and kept between processes."""
