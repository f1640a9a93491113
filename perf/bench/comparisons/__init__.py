"""One file for each comparison. It defines ORDER, its place in the table, and run(bench), which yields its rows."""
