"""The analyses by which `fuse` decides whether to inline a kernel."""
