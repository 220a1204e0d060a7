// The constant is transposed, padded and put in blocks. The result keeps its kernel.
builtin.module attributes {qcc.stage = "pack", qcc.target = "generic"} {
  func.func @f() -> !qcc.tensor<i8[3]> {
    %w = qcc.constant [1, 2, 3, 4, 5, 6] : !qcc.tensor<i8[2, 3]>
    %rhs = qcc.map "rhs" (%j in 3, %k in 2) : !qcc.tensor<i8[3, 2], padded[4, 2] block[d0:2]> {
      %v = qcc.read %w[%k, %j] : i8
      qcc.write %v to 0 [%j, %k]
    }
    %y = qcc.map "kernel0" (%i in 3) : !qcc.tensor<i8[3]> {
      %v = qcc.read %rhs[%i, 0] : i8
      qcc.write %v to 0 [%i]
    }
    func.return %y : !qcc.tensor<i8[3]>
  }
}
// CHECK-NOT:  %w
// CHECK:      %rhs = qcc.constant [1, 2, 4, 5, 3, 0, 6, 0]
// CHECK-NEXT: qcc.map "kernel0"
