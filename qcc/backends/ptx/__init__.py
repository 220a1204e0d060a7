"""The NVIDIA back end: kernels as PTX, and the launches that run them."""
