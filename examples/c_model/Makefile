# Exports all-MiniLM-L6-v2, and calls it from C. This needs the `examples` extra.
PYTHON ?= python3
BUILD ?= build

run: $(BUILD)/main
	$<

$(BUILD)/minilm.o:
	$(PYTHON) -m qcc compile --activation-scales per_token -o $@ \
	    "$$(cd .. && $(PYTHON) -c 'import minilm_search; print(minilm_search.model_path())')"

$(BUILD)/main: main.c $(BUILD)/minilm.o
	$(CC) -std=c99 -O2 -Wall -I$(BUILD) $^ -lm -o $@
