# Exports a Piper voice, and speaks a sentence from C. This needs the `examples` extra.
PYTHON ?= python3
BUILD ?= build

run: $(BUILD)/main
	$< $(BUILD)/speech.wav $$(cd .. && $(PYTHON) -c 'import speak; print(*speak.phoneme_ids())')

$(BUILD)/voice.o:
	$(PYTHON) -m qcc compile --size batch_size=1 -o $@ \
	    "$$(cd .. && $(PYTHON) -c 'import speak; print(speak.model_path())')"

$(BUILD)/main: main.c $(BUILD)/voice.o
	$(CC) -std=c99 -O2 -Wall -I$(BUILD) $^ -lm -o $@
