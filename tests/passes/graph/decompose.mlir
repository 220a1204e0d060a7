// A broadcast is a subscript that is missing, and a one-element constant is a literal.
func.func @f(%x: !qcc.tensor<f32[m, 4]>, %row: !qcc.tensor<f32[4]>) -> !qcc.tensor<f32[m, 4]> {
  %two = qcc.constant [2.0] : !qcc.tensor<f32[]>
  %sum = qcc.add %x, %row : !qcc.tensor<f32[m, 4]>
  %y = qcc.mul %sum, %two : !qcc.tensor<f32[m, 4]>
  func.return %y : !qcc.tensor<f32[m, 4]>
}
// CHECK-NOT:  qcc.constant
// CHECK:      qcc.map "add" (%i in m, %j in 4)
// CHECK-NEXT:   qcc.read %x[%i, %j]
// CHECK-NEXT:   qcc.read %row[%j]
// CHECK:      qcc.map "mul"
// CHECK:        qcc.literal 2.0 : f32
// CHECK:      qcc.map "copy"

// -----

// A run-time K gets a bound.
func.func @f(%a: !qcc.tensor<i8[2, k]>, %b: !qcc.tensor<i8[k, 3]>) -> !qcc.tensor<i32[2, 3]> {
  %c = qcc.matmul %a, %b : !qcc.tensor<i32[2, 3]>
  func.return %c : !qcc.tensor<i32[2, 3]>
}
// CHECK:      qcc.require [131071 - k]
// CHECK:      qcc.contract (%k in k) : i32 {
// CHECK-NEXT:   qcc.read %a[%i, %k]
// CHECK-NEXT:   qcc.read %b[%k, %j]

// -----

// A softmax lowers even if `canonicalize` was skipped.
func.func @f(%x: !qcc.tensor<f32[m, 4]>) -> !qcc.tensor<f32[m, 4]> {
  %p = qcc.softmax %x axes [1] : !qcc.tensor<f32[m, 4]>
  func.return %p : !qcc.tensor<f32[m, 4]>
}
// CHECK-NOT:  qcc.softmax
// CHECK:      qcc.reduce "max"
// CHECK:      qcc.map "exp"
// CHECK:      qcc.reduce "sum"
// CHECK:      qcc.map "mul"
