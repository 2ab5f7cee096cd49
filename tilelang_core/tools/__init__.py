"""The command line, and the reports that show the inside of a kernel."""
