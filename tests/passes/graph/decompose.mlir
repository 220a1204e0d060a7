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

// -----

// A convolution is a contraction that says whether its windows overlap.
func.func @conv(%x: !qcc.tensor<f32[1, 9, 4]>, %w: !qcc.tensor<f32[1, 12, 8]>) -> (!qcc.tensor<f32[1, 7, 1, 8]>, !qcc.tensor<f32[1, 3, 1, 8]>) {
  %y = qcc.conv %x, %w taps [3] steps [1] dilations [1] : !qcc.tensor<f32[1, 7, 1, 8]>
  %z = qcc.conv %x, %w taps [3] steps [3] dilations [1] : !qcc.tensor<f32[1, 3, 1, 8]>
  func.return %y, %z : !qcc.tensor<f32[1, 7, 1, 8]>, !qcc.tensor<f32[1, 3, 1, 8]>
}
// CHECK: qcc.contract (%k in 12) windows : f32
// CHECK: qcc.contract (%{{k.*}} in 12) : f32

// -----

// So does a product of a sliding view, which is how a convolution may be spelled out.
func.func @frames(%x: !qcc.tensor<f32[9]>, %w: !qcc.tensor<f32[3, 8]>) -> !qcc.tensor<f32[7, 8]> {
  %frames = qcc.sliding %x axis 0 step 1 dilation 1 : !qcc.tensor<f32[7, 3]>
  %y = qcc.matmul %frames, %w : !qcc.tensor<f32[7, 8]>
  func.return %y : !qcc.tensor<f32[7, 8]>
}
// CHECK: qcc.contract (%k in 3) windows : f32

// -----

// A block-scaled product is one kernel, with its contraction inside the sum of its groups.
func.func @scaled(%x: !qcc.tensor<i8[4, m, 32]>, %w: !qcc.tensor<i8[4, 32, 8]>, %s: !qcc.tensor<f32[4, 1, 8]>) -> !qcc.tensor<f32[m, 8]> {
  %y = qcc.scaled_matmul %x, %w, %s scaling "mul" : !qcc.tensor<f32[m, 8]>
  func.return %y : !qcc.tensor<f32[m, 8]>
}
// CHECK: qcc.reduce "sum" (%r in 4) order "steps" : f32
// CHECK-NEXT: qcc.contract (%k in 32) : i32
// CHECK: qcc.read %s[%r, 0, %j]
// CHECK-NEXT: qcc.mul

// -----

// A norm and its statistics share their reductions.
func.func @norm(%x: !qcc.tensor<f32[m, 8]>, %eps: !qcc.tensor<f32[]>) -> (!qcc.tensor<f32[m, 8]>, !qcc.tensor<f32[m, 1]>) {
  %y = qcc.norm %x, %eps axes [1] : !qcc.tensor<f32[m, 8]>
  %s = qcc.norm %x, %eps axes [1] statistic "scale" : !qcc.tensor<f32[m, 1]>
  func.return %y, %s : !qcc.tensor<f32[m, 8]>, !qcc.tensor<f32[m, 1]>
}
// CHECK: qcc.reduce "sum"
// CHECK-NOT: qcc.reduce
