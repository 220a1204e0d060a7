// A prologue, a transposition and an epilogue all join the contraction's kernel.
func.func @f(%x: !qcc.tensor<i8[m, 8]>, %w: !qcc.tensor<i8[4, 8]>) -> !qcc.tensor<f32[m, 4]> {
  %a = qcc.abs %x : !qcc.tensor<i8[m, 8]>
  %b = qcc.transpose %w [1, 0] : !qcc.tensor<i8[8, 4]>
  %c = qcc.matmul %a, %b : !qcc.tensor<i32[m, 4]>
  %y = qcc.cast %c : !qcc.tensor<f32[m, 4]>
  func.return %y : !qcc.tensor<f32[m, 4]>
}
// CHECK:      qcc.map "kernel0" (%i in m, %j in 4)
// CHECK-NEXT:   qcc.contract (%k in 8)
// CHECK-NEXT:     qcc.read %x[%i, %k]
// CHECK-NEXT:     qcc.abs
// CHECK-NEXT:     qcc.read %w[%j, %k]
// CHECK:        qcc.cast
// CHECK-NOT:  qcc.map

// -----

// A costly function is not repeated along a broadcast.
func.func @f(%x: !qcc.tensor<f32[m, 4]>, %s: !qcc.tensor<f32[4]>) -> !qcc.tensor<f32[m, 4]> {
  %e = qcc.exp %s : !qcc.tensor<f32[4]>
  %y = qcc.mul %x, %e : !qcc.tensor<f32[m, 4]>
  func.return %y : !qcc.tensor<f32[m, 4]>
}
// CHECK:     qcc.map "kernel0" (%i in 4)
// CHECK:       qcc.exp
// CHECK:     qcc.map "kernel1"
// CHECK-NOT:   qcc.exp

// -----

// A batch of short contractions, summed over the batch, nests: each is a group.
func.func @f(%x: !qcc.tensor<i8[4, m, 32]>, %w: !qcc.tensor<i4[4, 32, 8]>) -> !qcc.tensor<f32[m, 8]> {
  %sums = qcc.matmul %x, %w : !qcc.tensor<i32[4, m, 8]>
  %floats = qcc.cast %sums : !qcc.tensor<f32[4, m, 8]>
  %y = qcc.reduce_axis "sum" %floats axis 0 : !qcc.tensor<f32[m, 8]>
  func.return %y : !qcc.tensor<f32[m, 8]>
}
// CHECK:      qcc.map "kernel0" (%i in m, %j in 8)
// CHECK-NEXT:   qcc.reduce "sum" (%r in 4) order "steps" : f32 {
// CHECK-NEXT:     qcc.contract (%k in 32) : i32 {
// CHECK:          qcc.cast {{.*}} : f32
// CHECK-NOT:  qcc.map
