/* The spectral-element formulas as plain loops, or with XSMM in libxsmm's kernels, with LX fixed when compiling. */
#define CUBE (LX * LX * LX)
#define EACH for (int k = 0; k < LX; k++) for (int j = 0; j < LX; j++) for (int i = 0; i < LX; i++)
#define AT(k, j, i) (((k) * LX + (j)) * LX + (i))

typedef const double *restrict in;

static inline void weak(in dxt, in dyt, in dzt, in wr, in ws, in wt, double *restrict out) {
  EACH {
    double sum = 0;
    for (int l = 0; l < LX; l++)
      sum += dxt[l * LX + i] * wr[AT(k, j, l)] + dyt[l * LX + j] * ws[AT(k, l, i)] +
             dzt[l * LX + k] * wt[AT(l, j, i)];
    out[AT(k, j, i)] = sum;
  }
}

/* The same, one direction at a time. The benchmark keeps whichever is faster. */
static inline void weak_apart(in dxt, in dyt, in dzt, in wr, in ws, in wt, double *restrict out) {
  EACH {
    double sum = 0;
    for (int l = 0; l < LX; l++) sum += dxt[l * LX + i] * wr[AT(k, j, l)];
    out[AT(k, j, i)] = sum;
  }
  EACH {
    double sum = 0;
    for (int l = 0; l < LX; l++) sum += dyt[l * LX + j] * ws[AT(k, l, i)];
    out[AT(k, j, i)] += sum;
  }
  EACH {
    double sum = 0;
    for (int l = 0; l < LX; l++) sum += dzt[l * LX + k] * wt[AT(l, j, i)];
    out[AT(k, j, i)] += sum;
  }
}

#ifdef XSMM
/* Each direction as small matrix products, in libxsmm's generated kernels. It is column-major. */
#include <libxsmm.h>
static libxsmm_dmmfunction along_i, along_j, along_k, adding_j, adding_k;

__attribute__((constructor(1000))) static void generate(void) {
  const double zero = 0, one = 1;
  const int flags = LIBXSMM_GEMM_FLAG_TRANS_B, none = LIBXSMM_GEMM_PREFETCH_NONE;
  libxsmm_init();
  along_i = libxsmm_dmmdispatch(LX, LX * LX, LX, 0, 0, 0, &one, &zero, 0, &none);
  along_j = libxsmm_dmmdispatch(LX, LX, LX, 0, 0, 0, &one, &zero, &flags, &none);
  along_k = libxsmm_dmmdispatch(LX * LX, LX, LX, 0, 0, 0, &one, &zero, &flags, &none);
  adding_j = libxsmm_dmmdispatch(LX, LX, LX, 0, 0, 0, &one, &one, &flags, &none);
  adding_k = libxsmm_dmmdispatch(LX * LX, LX, LX, 0, 0, 0, &one, &one, &flags, &none);
}

static inline void weak_xsmm(in dxt, in dyt, in dzt, in wr, in ws, in wt, double *restrict out) {
  along_i(dxt, wr, out);
  for (int k = 0; k < LX; k++) adding_j(ws + AT(k, 0, 0), dyt, out + AT(k, 0, 0));
  adding_k(wt, dzt, out);
}

static inline void gradient(in dx, in dy, in dz, in u, double *wr, double *ws, double *wt) {
  along_i(dx, u, wr);
  for (int k = 0; k < LX; k++) along_j(u + AT(k, 0, 0), dy, ws + AT(k, 0, 0));
  along_k(u, dz, wt);
}
#else
static inline void gradient(in dx, in dy, in dz, in u, double *restrict wr, double *restrict ws,
                            double *restrict wt) {
  EACH {
    double r = 0, s = 0, t = 0;
    for (int l = 0; l < LX; l++) {
      r += dx[l * LX + i] * u[AT(k, j, l)];
      s += dy[l * LX + j] * u[AT(k, l, i)];
      t += dz[l * LX + k] * u[AT(l, j, i)];
    }
    wr[AT(k, j, i)] = r, ws[AT(k, j, i)] = s, wt[AT(k, j, i)] = t;
  }
}
#endif

void cdtp(in x, in dr, in ds, in dt, in dxt, in dyt, in dzt, in w3, double *restrict out, long n) {
  double wr[CUBE], ws[CUBE], wt[CUBE];
  for (long e = 0; e < n * CUBE; e += CUBE) {
    for (int p = 0; p < CUBE; p++) {
      double w = x[e + p] * w3[p];
      wr[p] = w * dr[e + p], ws[p] = w * ds[e + p], wt[p] = w * dt[e + p];
    }
    WEAK(dxt, dyt, dzt, wr, ws, wt, out + e);
  }
}

void ax_helm(in u, in dx, in dy, in dz, in dxt, in dyt, in dzt, in h1, in g11, in g22, in g33,
             in g12, in g13, in g23, double *restrict out, long n) {
  double wr[CUBE], ws[CUBE], wt[CUBE];
  for (long e = 0; e < n * CUBE; e += CUBE) {
    gradient(dx, dy, dz, u + e, wr, ws, wt);
    for (int p = 0; p < CUBE; p++) {
      double r = wr[p], s = ws[p], t = wt[p];
      wr[p] = h1[e + p] * (g11[e + p] * r + g12[e + p] * s + g13[e + p] * t);
      ws[p] = h1[e + p] * (g12[e + p] * r + g22[e + p] * s + g23[e + p] * t);
      wt[p] = h1[e + p] * (g13[e + p] * r + g23[e + p] * s + g33[e + p] * t);
    }
    WEAK(dxt, dyt, dzt, wr, ws, wt, out + e);
  }
}

static double dot(in a, in b, long n) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (long p = 0; p < n; p++) sum += a[p] * b[p];
  return sum;
}

/* Adds the stiffness matrix times v to image, an element at a time. */
static void stiffness(in v, in g, in d, in dt, const long *numbers, double *restrict image, long n) {
  double u[CUBE], wr[CUBE], ws[CUBE], wt[CUBE];
  const long size = n * CUBE;
  for (long e = 0; e < size; e += CUBE) {
    for (int p = 0; p < CUBE; p++) u[p] = v[numbers[e + p]];
    gradient(dt, dt, dt, u, wr, ws, wt);
    for (long p = 0, at = e; p < CUBE; p++, at++) {
      double r = wr[p], s = ws[p], t = wt[p];
      wr[p] = g[at] * r + g[3 * size + at] * s + g[4 * size + at] * t;
      ws[p] = g[3 * size + at] * r + g[size + at] * s + g[5 * size + at] * t;
      wt[p] = g[4 * size + at] * r + g[5 * size + at] * s + g[2 * size + at] * t;
    }
    WEAK(d, d, d, wr, ws, wt, u);
    for (int p = 0; p < CUBE; p++) image[numbers[e + p]] += u[p];
  }
}

/* The conjugate gradients of examples/poisson.py. `work` has four values for each node. */
long poisson(in f, in mass, in g, in d, in dt, const long *numbers, in inside, double *work,
             double *restrict out, long n, long nodes) {
  double *restrict x = work, *restrict residual = x + nodes;
  double *restrict direction = residual + nodes, *restrict image = direction + nodes;
  long steps = 0;
  for (long p = 0; p < nodes; p++) x[p] = residual[p] = 0;
  for (long p = 0; p < n * CUBE; p++) residual[numbers[p]] += f[p] * mass[p];
  for (long p = 0; p < nodes; p++) direction[p] = residual[p] *= inside[p];
  for (double norm = dot(residual, residual, nodes), goal = 1e-26 * norm; norm > goal; steps++) {
    for (long p = 0; p < nodes; p++) image[p] = 0;
    stiffness(direction, g, d, dt, numbers, image, n);
    for (long p = 0; p < nodes; p++) image[p] *= inside[p];
    double length = norm / dot(direction, image, nodes), previous = norm;
    for (long p = 0; p < nodes; p++) x[p] += length * direction[p], residual[p] -= length * image[p];
    norm = dot(residual, residual, nodes);
    for (long p = 0; p < nodes; p++) direction[p] = residual[p] + norm / previous * direction[p];
  }
  for (long p = 0; p < n * CUBE; p++) out[p] = x[numbers[p]];
  return steps;
}
