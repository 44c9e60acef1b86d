"""What a fit leaves: draws, tables, plots and files."""
