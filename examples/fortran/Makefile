# Exports cdtp and a whole Poisson solve, and calls them on Fortran programs' own arrays.
QCC ?= qcc
BUILD ?= build

run: $(BUILD)/main $(BUILD)/solve
	$(BUILD)/main
	$(BUILD)/solve

$(BUILD)/cdtp.o: cdtp.py
	$(QCC) compile cdtp.py:program --fortran -o $@

$(BUILD)/poisson.o: solver.py ../poisson.py
	$(QCC) compile solver.py:program --fortran -o $@

$(BUILD)/main: main.f90 $(BUILD)/cdtp.o
	gfortran -O2 -Wall -J$(BUILD) $(BUILD)/cdtp.f90 $^ -o $@

$(BUILD)/solve: solve.f90 $(BUILD)/poisson.o
	gfortran -O2 -Wall -J$(BUILD) $(BUILD)/poisson.f90 $^ -o $@
