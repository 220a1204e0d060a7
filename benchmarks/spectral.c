/* The spectral-element formulas as plain loops, with LX fixed when compiling. */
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
    EACH {
      double r = 0, s = 0, t = 0;
      for (int l = 0; l < LX; l++) {
        r += dx[l * LX + i] * u[e + AT(k, j, l)];
        s += dy[l * LX + j] * u[e + AT(k, l, i)];
        t += dz[l * LX + k] * u[e + AT(l, j, i)];
      }
      wr[AT(k, j, i)] = r, ws[AT(k, j, i)] = s, wt[AT(k, j, i)] = t;
    }
    for (int p = 0; p < CUBE; p++) {
      double r = wr[p], s = ws[p], t = wt[p];
      wr[p] = h1[e + p] * (g11[e + p] * r + g12[e + p] * s + g13[e + p] * t);
      ws[p] = h1[e + p] * (g12[e + p] * r + g22[e + p] * s + g23[e + p] * t);
      wt[p] = h1[e + p] * (g13[e + p] * r + g23[e + p] * s + g33[e + p] * t);
    }
    WEAK(dxt, dyt, dzt, wr, ws, wt, out + e);
  }
}
