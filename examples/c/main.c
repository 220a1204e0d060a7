#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "layer.h"

enum { M = 100, K = 768, N = 3072 };
static int8_t x[M][K];
static float x_scale[M], y[M][N];

static double expected(int row, int column) {
  double sum = 0;
  for (int k = 0; k < K; k++) sum += x[row][k] * ((k * N + column) % 255 - 127);
  sum = sum * 3e-4 * x_scale[row] + 0.5;
  return 0.5 * sum * (1 + erf(sum / sqrt(2)));
}

int main(void) {
  for (int row = 0; row < M; row++) {
    x_scale[row] = 0.02f;
    for (int k = 0; k < K; k++) x[row][k] = (int8_t)(rand() % 256 - 128);
  }

  qcc_pool pool = qcc_openmp_pool(omp_get_max_threads());
  size_t bytes = layer_workspace_size(M, &pool);
  void *workspace = malloc(bytes);
  int32_t status = layer_run(x[0], x_scale, y[0], M, workspace, bytes, &pool);
  free(workspace);
  if (status == QCC_UNSUPPORTED_CPU) fprintf(stderr, "no %s\n", layer_missing_feature());
  if (status != QCC_SUCCESS) return 1;

  for (int row = 0; row < M; row++)
    for (int column = row; column < N; column += 97)
      if (!(fabs(y[row][column] - expected(row, column)) < 1e-5)) return 2;
  printf("%s, on %d threads, agrees with plain C\n", layer_target(), (int)pool.threads);
  return 0;
}
