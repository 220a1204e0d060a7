"""Runs PTX: on a GPU through the CUDA driver, or in the simulator."""
