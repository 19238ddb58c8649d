"""How models write reasoning and calls: a file for each format, and the parts that they share."""
