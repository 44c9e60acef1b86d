"""What a fit leaves: draws, tables, diagnostics, plots and files."""
