"""The data that tasks read: files and hub data sets, as streams of rows. Their text is never interpolated."""
