"""What users call: compiling, `jit`, programs, saving and tuning."""
