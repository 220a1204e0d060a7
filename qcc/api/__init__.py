"""The functions and classes that users call: compiling, `jit`, programs, saving and tuning."""
