"""`precision=` and `weights=`."""
