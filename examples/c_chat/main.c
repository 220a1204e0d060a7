/* main COUNT TOKEN... prints the COUNT likeliest tokens that follow, one after another. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

/* The step's arrays. The layers' caches lie between the last two. */
enum { TOKENS, SEQUENCES, PAGES, WANTED, LOGITS = model_array_count - 1, PAGE_TOKENS = 128 };

/* count, sequences, width, last, capacity, slots: one sequence, which has all of the pages. */
#define SIZES count, 1, pages, 1, pages, 1

int main(int argc, char **argv) {
  const int32_t wanted = argc > 2 ? atoi(argv[1]) : 0;
  if (wanted < 1) return fprintf(stderr, "usage: %s COUNT TOKEN...\n", argv[0]), 2;
  int32_t count = argc - 2;
  const int32_t end = count + wanted, pages = end / PAGE_TOKENS + 1;

  void *arrays[model_array_count];
  for (int n = 0; n < model_array_count; n++) arrays[n] = malloc(model_array_bytes(n, SIZES));
  int32_t *tokens = arrays[TOKENS], *sequence = arrays[SEQUENCES], *tables = arrays[PAGES];
  const float *logits = arrays[LOGITS];
  const size_t vocabulary = model_array_bytes(LOGITS, SIZES) / sizeof(float);
  for (size_t n = 0; n < model_array_bytes(PAGES, SIZES) / sizeof(int32_t); n++) tables[n] = n % pages;
  for (int n = 0; n < count; n++) tokens[n] = atoi(argv[n + 2]);

  for (int32_t length = count; length < end; length++) {
    /* Its first row, its rows, its length, its state's slot, and the length that it will reach. */
    const int32_t fields[] = {0, count, length, 0, end};
    for (int n = 0; n < 5; n++) sequence[n] = fields[n];
    *(int32_t *)arrays[WANTED] = count - 1;

    const size_t bytes = model_workspace_size(SIZES, NULL);
    void *workspace = malloc(bytes);
    const int32_t status = model_run_arrays(arrays, SIZES, workspace, bytes, NULL);
    free(workspace);
    if (status != QCC_SUCCESS) return fprintf(stderr, "the step gave status %d\n", status), 1;

    size_t best = 0;
    for (size_t n = 1; n < vocabulary; n++)
      if (logits[n] > logits[best]) best = n;
    printf("%zu\n", best);
    count = 1;
    tokens[0] = (int32_t)best;
  }
  for (int n = 0; n < model_array_count; n++) free(arrays[n]);
  return 0;
}
