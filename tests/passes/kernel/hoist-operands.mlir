// The left operand is hoisted widened, and the constant right one as narrow as it is.
builtin.module attributes {qcc.stage = "legalize", qcc.target = "avx2"} {
  func.func @f(%x: !qcc.tensor<i8[m, 2]>) -> !qcc.tensor<i32[m, 3]> {
    %w = qcc.constant [1, 2, 3, 4, 5, 6] : !qcc.tensor<i8[2, 3]>
    %y = qcc.map "kernel0" (%batch in 1, %row in m, %column in 3) : !qcc.tensor<i32[m, 3]> {
      %acc = qcc.contract (%k in 2) atom "vpmaddwd.256" : i32 {
        %l = qcc.read %x[%row, %k] : i8
        %r = qcc.read %w[%k, %column] : i8
        %wide_l = qcc.cast %l : i16
        %wide_r = qcc.cast %r : i16
        qcc.yield %wide_l, %wide_r
      }
      qcc.write %acc to 0 [%row, %column]
    }
    func.return %y : !qcc.tensor<i32[m, 3]>
  }
}
// CHECK:      %lhs = qcc.map "kernel0_lhs" {{.*}} : !qcc.tensor<i16[1, m, 2]>
// CHECK:      %rhs = qcc.map "kernel0_rhs" {{.*}} : !qcc.tensor<i8[1, 3, 2]>
// CHECK:      qcc.contract
// CHECK-NEXT:   qcc.read %lhs[0,
// CHECK-NEXT:   qcc.read %rhs[0,
// CHECK-NEXT:   qcc.cast
// CHECK-NEXT:   qcc.yield

// -----

// Operands that the atom can read where they are stay there.
builtin.module attributes {qcc.stage = "legalize", qcc.target = "neon-dot"} {
  func.func @f(%x: !qcc.tensor<i8[m, 8]>, %w: !qcc.tensor<i8[8, 64]>) -> !qcc.tensor<i32[m, 64]> {
    %y = qcc.map "kernel0" (%batch in 1, %row in m, %column in 64) : !qcc.tensor<i32[m, 64]> {
      %acc = qcc.contract (%k in 8) atom "sdot" : i32 {
        %l = qcc.read %x[%row, %k] : i8
        %r = qcc.read %w[%k, %column] : i8
        qcc.yield %l, %r
      }
      qcc.write %acc to 0 [%row, %column]
    }
    func.return %y : !qcc.tensor<i32[m, 64]>
  }
}
// CHECK-NOT: kernel0_
