// A spelled-out GELU becomes one op.
func.func @f(%x: !qcc.tensor<f32[m]>, %z: !qcc.tensor<f32[m]>) -> !qcc.tensor<f32[m]> attributes {qcc.recognize_operators} {
  %root = qcc.constant [1.4142135] : !qcc.tensor<f32[]>
  %one = qcc.constant [1.0] : !qcc.tensor<f32[]>
  %half = qcc.constant [0.5] : !qcc.tensor<f32[]>
  %scaled = qcc.div %x, %root : !qcc.tensor<f32[m]>
  %erf = qcc.erf %scaled : !qcc.tensor<f32[m]>
  %gate = qcc.add %erf, %one : !qcc.tensor<f32[m]>
  %gated = qcc.mul %x, %gate : !qcc.tensor<f32[m]>
  %y = qcc.mul %gated, %half : !qcc.tensor<f32[m]>
  func.return %y : !qcc.tensor<f32[m]>
}
// CHECK:      func.func @f
// CHECK-NEXT:   %gelu = qcc.gelu %x
// CHECK-NEXT:   func.return %gelu

// -----

// A function without the attribute is computed as written.
func.func @f(%x: !qcc.tensor<f32[m]>, %z: !qcc.tensor<f32[m]>) -> !qcc.tensor<f32[m]> {
  %root = qcc.constant [1.4142135] : !qcc.tensor<f32[]>
  %one = qcc.constant [1.0] : !qcc.tensor<f32[]>
  %half = qcc.constant [0.5] : !qcc.tensor<f32[]>
  %scaled = qcc.div %x, %root : !qcc.tensor<f32[m]>
  %erf = qcc.erf %scaled : !qcc.tensor<f32[m]>
  %gate = qcc.add %erf, %one : !qcc.tensor<f32[m]>
  %gated = qcc.mul %x, %gate : !qcc.tensor<f32[m]>
  %y = qcc.mul %gated, %half : !qcc.tensor<f32[m]>
  func.return %y : !qcc.tensor<f32[m]>
}
// CHECK-NOT:  qcc.gelu
// CHECK:      qcc.erf
// CHECK:      %y = qcc.mul %gated, %half

// -----

// A near miss: the divisor is not the root of 2.
func.func @f(%x: !qcc.tensor<f32[m]>, %z: !qcc.tensor<f32[m]>) -> !qcc.tensor<f32[m]> attributes {qcc.recognize_operators} {
  %root = qcc.constant [1.4142] : !qcc.tensor<f32[]>
  %one = qcc.constant [1.0] : !qcc.tensor<f32[]>
  %half = qcc.constant [0.5] : !qcc.tensor<f32[]>
  %scaled = qcc.div %x, %root : !qcc.tensor<f32[m]>
  %erf = qcc.erf %scaled : !qcc.tensor<f32[m]>
  %gate = qcc.add %erf, %one : !qcc.tensor<f32[m]>
  %gated = qcc.mul %x, %gate : !qcc.tensor<f32[m]>
  %y = qcc.mul %gated, %half : !qcc.tensor<f32[m]>
  func.return %y : !qcc.tensor<f32[m]>
}
// CHECK-NOT:  qcc.gelu
// CHECK:      qcc.erf
// CHECK:      %y = qcc.mul %gated, %half

// -----

// A near miss: the gate multiplies another tensor.
func.func @f(%x: !qcc.tensor<f32[m]>, %z: !qcc.tensor<f32[m]>) -> !qcc.tensor<f32[m]> attributes {qcc.recognize_operators} {
  %root = qcc.constant [1.4142135] : !qcc.tensor<f32[]>
  %one = qcc.constant [1.0] : !qcc.tensor<f32[]>
  %half = qcc.constant [0.5] : !qcc.tensor<f32[]>
  %scaled = qcc.div %x, %root : !qcc.tensor<f32[m]>
  %erf = qcc.erf %scaled : !qcc.tensor<f32[m]>
  %gate = qcc.add %erf, %one : !qcc.tensor<f32[m]>
  %gated = qcc.mul %z, %gate : !qcc.tensor<f32[m]>
  %y = qcc.mul %gated, %half : !qcc.tensor<f32[m]>
  func.return %y : !qcc.tensor<f32[m]>
}
// CHECK-NOT:  qcc.gelu
// CHECK:      qcc.erf
// CHECK:      %y = qcc.mul %gated, %half

// -----

// The tanh approximation, with its cube in a wider type and a constant behind a view.
func.func @f(%x: !qcc.tensor<f16[m]>) -> !qcc.tensor<f16[1, m]> attributes {qcc.recognize_operators} {
  %a = qcc.constant [0.044715] : !qcc.tensor<f16[]>
  %b = qcc.constant [0.79788] : !qcc.tensor<f16[]>
  %one = qcc.constant [1.0] : !qcc.tensor<f16[]>
  %scalar = qcc.constant [0.5] : !qcc.tensor<f16[]>
  %half = qcc.broadcast %scalar : !qcc.tensor<f16[1, 1]>
  %wide = qcc.cast %x : !qcc.tensor<f32[m]>
  %square = qcc.mul %wide, %wide : !qcc.tensor<f32[m]>
  %cube = qcc.mul %square, %wide : !qcc.tensor<f32[m]>
  %narrow = qcc.cast %cube : !qcc.tensor<f16[m]>
  %term = qcc.mul %a, %narrow : !qcc.tensor<f16[m]>
  %cubic = qcc.add %x, %term : !qcc.tensor<f16[m]>
  %argument = qcc.mul %cubic, %b : !qcc.tensor<f16[m]>
  %tanh = qcc.tanh %argument : !qcc.tensor<f16[m]>
  %gate = qcc.add %one, %tanh : !qcc.tensor<f16[m]>
  %halved = qcc.mul %x, %half : !qcc.tensor<f16[1, m]>
  %y = qcc.mul %halved, %gate : !qcc.tensor<f16[1, m]>
  func.return %y : !qcc.tensor<f16[1, m]>
}
// CHECK:      func.func @f
// CHECK-NEXT:   %gelu_tanh = qcc.gelu_tanh %x
// CHECK-NEXT:   %reshape = qcc.reshape %gelu_tanh
// CHECK-NEXT:   func.return %reshape

// -----

// A norm divides once for each row.
func.func @f(%x: !qcc.tensor<f32[m, 4]>) -> !qcc.tensor<f32[m, 4]> attributes {qcc.recognize_operators} {
  %count = qcc.constant [4.0] : !qcc.tensor<f32[]>
  %eps = qcc.constant [0.001] : !qcc.tensor<f32[]>
  %square = qcc.mul %x, %x : !qcc.tensor<f32[m, 4]>
  %sum = qcc.reduce_axis "sum" %square axis 1 : !qcc.tensor<f32[m]>
  %column = qcc.reshape %sum : !qcc.tensor<f32[m, 1]>
  %mean = qcc.div %column, %count : !qcc.tensor<f32[m, 1]>
  %variance = qcc.add %mean, %eps : !qcc.tensor<f32[m, 1]>
  %deviation = qcc.sqrt %variance : !qcc.tensor<f32[m, 1]>
  %y = qcc.div %x, %deviation : !qcc.tensor<f32[m, 4]>
  func.return %y : !qcc.tensor<f32[m, 4]>
}
// CHECK:      %const = qcc.constant [1.0]
// CHECK-NEXT: %div = qcc.div %const, %deviation
// CHECK-NEXT: %mul = qcc.mul %x, %div

// -----

// A near miss: the sum is not divided by its number of terms.
func.func @f(%x: !qcc.tensor<f32[m, 4]>) -> !qcc.tensor<f32[m, 4]> attributes {qcc.recognize_operators} {
  %count = qcc.constant [3.0] : !qcc.tensor<f32[]>
  %eps = qcc.constant [0.001] : !qcc.tensor<f32[]>
  %square = qcc.mul %x, %x : !qcc.tensor<f32[m, 4]>
  %sum = qcc.reduce_axis "sum" %square axis 1 : !qcc.tensor<f32[m]>
  %column = qcc.reshape %sum : !qcc.tensor<f32[m, 1]>
  %mean = qcc.div %column, %count : !qcc.tensor<f32[m, 1]>
  %variance = qcc.add %mean, %eps : !qcc.tensor<f32[m, 1]>
  %deviation = qcc.sqrt %variance : !qcc.tensor<f32[m, 1]>
  %y = qcc.div %x, %deviation : !qcc.tensor<f32[m, 4]>
  func.return %y : !qcc.tensor<f32[m, 4]>
}
// CHECK:      %y = qcc.div %x, %deviation

// -----

// Attention's scores are multiplied by a constant reciprocal.
func.func @f(%q: !qcc.tensor<f32[m, 16]>, %k: !qcc.tensor<f32[16, n]>, %mask: !qcc.tensor<f32[n]>) -> !qcc.tensor<f32[m, n]> attributes {qcc.recognize_operators} {
  %root = qcc.constant [4.0] : !qcc.tensor<f32[]>
  %scores = qcc.matmul %q, %k : !qcc.tensor<f32[m, n]>
  %scaled = qcc.div %scores, %root : !qcc.tensor<f32[m, n]>
  %masked = qcc.add %scaled, %mask : !qcc.tensor<f32[m, n]>
  %p = qcc.softmax %masked axes [1] : !qcc.tensor<f32[m, n]>
  func.return %p : !qcc.tensor<f32[m, n]>
}
// CHECK:      %const = qcc.constant [0.25]
// CHECK-NEXT: %mul = qcc.mul %scores, %const
// CHECK-NEXT: %masked = qcc.add %mul, %mask

// -----

// A near miss: the scaled scores have another use.
func.func @f(%q: !qcc.tensor<f32[m, 16]>, %k: !qcc.tensor<f32[16, n]>, %mask: !qcc.tensor<f32[n]>) -> (!qcc.tensor<f32[m, n]>, !qcc.tensor<f32[m, n]>) attributes {qcc.recognize_operators} {
  %root = qcc.constant [4.0] : !qcc.tensor<f32[]>
  %scores = qcc.matmul %q, %k : !qcc.tensor<f32[m, n]>
  %scaled = qcc.div %scores, %root : !qcc.tensor<f32[m, n]>
  %masked = qcc.add %scaled, %mask : !qcc.tensor<f32[m, n]>
  %p = qcc.softmax %masked axes [1] : !qcc.tensor<f32[m, n]>
  func.return %p, %scaled : !qcc.tensor<f32[m, n]>, !qcc.tensor<f32[m, n]>
}
// CHECK:      %scaled = qcc.div %scores, %root

// -----

// In any function, a softmax is expanded, and the scale of its rows follows the matmul.
func.func @f(%x: !qcc.tensor<f32[m, n]>, %v: !qcc.tensor<f32[n, 8]>) -> !qcc.tensor<f32[m, 8]> {
  %p = qcc.softmax %x axes [1] : !qcc.tensor<f32[m, n]>
  %y = qcc.matmul %p, %v : !qcc.tensor<f32[m, 8]>
  func.return %y : !qcc.tensor<f32[m, 8]>
}
// CHECK-NOT:  qcc.softmax
// CHECK:      qcc.reduce_axis "max" %x axis 1 empty 1
// CHECK:      %exp = qcc.exp
// CHECK:      %mul = qcc.mul %exp, %const
// CHECK-NEXT: qcc.reduce_axis "sum" %mul axis 1
// CHECK:      %div = qcc.div
// CHECK-NEXT: %matmul = qcc.matmul %mul, %v
// CHECK-NEXT: qcc.mul %matmul, %div

// -----

// A near miss: the scale of a softmax of columns varies along K.
func.func @f(%x: !qcc.tensor<f32[m, n]>, %v: !qcc.tensor<f32[n, 8]>) -> !qcc.tensor<f32[m, 8]> {
  %p = qcc.softmax %x axes [0] : !qcc.tensor<f32[m, n]>
  %y = qcc.matmul %p, %v : !qcc.tensor<f32[m, 8]>
  func.return %y : !qcc.tensor<f32[m, 8]>
}
// CHECK:      %mul = qcc.mul %exp, %div
// CHECK-NEXT: %y = qcc.matmul %mul, %v

// -----

// Spelled-out attention becomes one op, with the scale and the mask as operands.
func.func @f(%q: !qcc.tensor<f32[2, m, 8]>, %k: !qcc.tensor<f32[2, 8, n]>, %v: !qcc.tensor<f32[2, n, 8]>, %mask: !qcc.tensor<f32[n]>) -> !qcc.tensor<f32[2, m, 8]> attributes {qcc.recognize_operators} {
  %c = qcc.constant [4.0] : !qcc.tensor<f32[]>
  %product = qcc.matmul %q, %k : !qcc.tensor<f32[2, m, n]>
  %scaled = qcc.div %product, %c : !qcc.tensor<f32[2, m, n]>
  %scores = qcc.add %scaled, %mask : !qcc.tensor<f32[2, m, n]>
  %p = qcc.softmax %scores axes [2] : !qcc.tensor<f32[2, m, n]>
  %y = qcc.matmul %p, %v : !qcc.tensor<f32[2, m, 8]>
  func.return %y : !qcc.tensor<f32[2, m, 8]>
}
// CHECK:      qcc.constant [0.25]
// CHECK:      qcc.attention %q, %transpose, %v
// CHECK-NOT:  qcc.matmul

// -----

// A near miss: the scores are the divisor.
func.func @f(%q: !qcc.tensor<f32[2, m, 8]>, %k: !qcc.tensor<f32[2, 8, n]>, %v: !qcc.tensor<f32[2, n, 8]>, %mask: !qcc.tensor<f32[n]>) -> !qcc.tensor<f32[2, m, 8]> attributes {qcc.recognize_operators} {
  %c = qcc.constant [4.0] : !qcc.tensor<f32[]>
  %product = qcc.matmul %q, %k : !qcc.tensor<f32[2, m, n]>
  %scaled = qcc.div %c, %product : !qcc.tensor<f32[2, m, n]>
  %scores = qcc.add %scaled, %mask : !qcc.tensor<f32[2, m, n]>
  %p = qcc.softmax %scores axes [2] : !qcc.tensor<f32[2, m, n]>
  %y = qcc.matmul %p, %v : !qcc.tensor<f32[2, m, 8]>
  func.return %y : !qcc.tensor<f32[2, m, 8]>
}
// CHECK-NOT:  qcc.attention
// CHECK:      qcc.exp
