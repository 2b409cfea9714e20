"""One module a format, each with `SUFFIXES`, `find` and `read`, and what several of them share."""
