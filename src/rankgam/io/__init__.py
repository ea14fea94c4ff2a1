"""Reading of table files into frames, and atomic writing of files."""
