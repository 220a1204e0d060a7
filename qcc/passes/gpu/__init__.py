"""What only a GPU needs: shared-memory staging, software pipelining and barriers."""
