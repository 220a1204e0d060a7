#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "minilm.h"

enum { BATCH = 3, LENGTH = 5, WIDTH = 384 };
static const char *TEXTS[BATCH] = {"the dog runs", "a puppy runs", "the bank closed"};
static const int64_t IDS[BATCH][LENGTH] = {
    {101, 1996, 3899, 3216, 102}, {101, 1037, 17022, 3216, 102}, {101, 1996, 2924, 2701, 102}};

int main(void) {
  static int64_t mask[BATCH * LENGTH], types[BATCH * LENGTH];
  static float states[BATCH][LENGTH][WIDTH], sums[BATCH][WIDTH];
  for (int i = 0; i < BATCH * LENGTH; i++) mask[i] = 1;

  size_t bytes = minilm_workspace_size(BATCH, LENGTH, NULL);
  void *workspace = malloc(bytes);
  int32_t status = minilm_run(IDS[0], mask, types, states[0][0], BATCH, LENGTH, workspace, bytes, NULL);
  free(workspace);
  if (status != QCC_SUCCESS) return 1;

  for (int b = 0; b < BATCH; b++) {
    double product = 0, own = 0, first = 0;
    for (int i = 0; i < WIDTH; i++) {
      for (int t = 0; t < LENGTH; t++) sums[b][i] += states[b][t][i];
      product += sums[b][i] * sums[0][i];
      own += sums[b][i] * sums[b][i];
      first += sums[0][i] * sums[0][i];
    }
    printf("%5.2f  %s\n", product / sqrt(own * first), TEXTS[b]);
  }
  return 0;
}
