// Two contractions that share their outermost loop become stages, joined by a local tensor.
builtin.module attributes {qcc.target = "avx2"} {
  func.func @f(%u: !qcc.tensor<f64[n, 4, 4]>, %d: !qcc.tensor<f64[4, 4]>) -> !qcc.tensor<f64[n, 4, 4]> {
    %r = qcc.einsum "ejl,li->eji" %u, %d : !qcc.tensor<f64[n, 4, 4]>
    %s = qcc.einsum "lj,eli->eji" %d, %r : !qcc.tensor<f64[n, 4, 4]>
    func.return %s : !qcc.tensor<f64[n, 4, 4]>
  }
}
// CHECK:      %out = tile.alloc : !tile.buffer<f64[n, 4, 4]>
// CHECK-NEXT: tile.parallel "einsum_chain" (%slice in n) {
// CHECK-NEXT:   %r = qcc.map "einsum" (%j in 4, %l in 4) : !qcc.tensor<f64[4, 4], UB>
// CHECK:          qcc.read %u[%slice, %j, %k]
// CHECK:          qcc.read %r[%k_1, %l_1]
// CHECK:          qcc.store {{.*}} to %out[%slice, %j_2, %l_2]
// -----
// A task of one row would read the whole matrix for that row alone.
builtin.module attributes {qcc.target = "avx2"} {
  func.func @f(%x: !qcc.tensor<f32[n, 16]>, %w: !qcc.tensor<f32[16, 16]>) -> !qcc.tensor<f32[n, 16]> {
    %a = qcc.matmul %x, %w : !qcc.tensor<f32[n, 16]>
    %b = qcc.matmul %a, %w : !qcc.tensor<f32[n, 16]>
    func.return %b : !qcc.tensor<f32[n, 16]>
  }
}
// CHECK:     func.func
// CHECK-NOT: tile.parallel

// -----

// A normalization works on a few rows at a time.
func.func @f(%x: !qcc.tensor<f32[m, 64]>) -> !qcc.tensor<f32[m]> {
  %top = qcc.reduce_axis "max" %x axis 1 : !qcc.tensor<f32[m]>
  %column = qcc.reshape %top : !qcc.tensor<f32[m, 1]>
  %y = qcc.sub %x, %column : !qcc.tensor<f32[m, 64]>
  %sum = qcc.reduce_axis "sum" %y axis 1 : !qcc.tensor<f32[m]>
  func.return %sum : !qcc.tensor<f32[m]>
}
// CHECK: tile.parallel "reduce_axis_chain" (%slice in (m + 31) floordiv 32)
// CHECK:   qcc.reduce "max"
// CHECK:   qcc.reduce "sum"
// CHECK:   qcc.store
