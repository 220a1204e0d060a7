// A batch that only the left operand sees joins the rows, and no division is left.
builtin.module attributes {qcc.stage = "fuse", qcc.target = "avx2"} {
  func.func @f(%x: !qcc.tensor<i8[b, s, 8]>, %w: !qcc.tensor<i8[8, 4]>) -> !qcc.tensor<i32[b, s, 4]> {
    %y = qcc.map "kernel0" (%h in b, %i in s, %j in 4) : !qcc.tensor<i32[b, s, 4]> {
      %acc = qcc.contract (%k in 8) : i32 {
        %l = qcc.read %x[%h, %i, %k] : i8
        %r = qcc.read %w[%k, %j] : i8
        qcc.yield %l, %r
      }
      qcc.write %acc to 0 [%h, %i, %j]
    }
    func.return %y : !qcc.tensor<i32[b, s, 4]>
  }
}
// CHECK: (%batch in 1, %row in b*s, %column in 4)
// CHECK:   qcc.read %x[8*%row + %k]
// CHECK:   qcc.read %w[%k, %column]
// CHECK:   qcc.write %acc to 0 [4*%row + %column]
