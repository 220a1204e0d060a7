# Exports cdtp, and calls it on a Fortran program's own arrays.
QCC ?= qcc
BUILD ?= build

run: $(BUILD)/main
	$<

$(BUILD)/cdtp.o: cdtp.py
	$(QCC) compile cdtp.py:program --fortran -o $@

$(BUILD)/main: main.f90 $(BUILD)/cdtp.o
	gfortran -O2 -Wall -J$(BUILD) $(BUILD)/cdtp.f90 $^ -o $@
