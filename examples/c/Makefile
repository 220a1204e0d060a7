# Exports an int8 layer, and runs it from C on OpenMP's threads.
QCC ?= qcc
BUILD ?= build

run: $(BUILD)/main
	$<

$(BUILD)/layer.o: layer.py
	$(QCC) compile layer.py:layer --input 'x:int8[m,768]' --input 'x_scale:float32[m]' -o $@

$(BUILD)/main: main.c $(BUILD)/layer.o
	$(CC) -std=c99 -O2 -Wall -fopenmp -I$(BUILD) $^ -lm -o $@
