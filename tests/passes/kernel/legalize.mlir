// This atom wants one unsigned operand, so 128 times each row's sum comes off again.
builtin.module attributes {qcc.stage = "collapse", qcc.target = "avx512-vnni"} {
  func.func @f(%x: !qcc.tensor<i8[m, 8]>, %w: !qcc.tensor<i8[8, 64]>) -> !qcc.tensor<i32[m, 64]> {
    %y = qcc.map "kernel0" (%batch in 1, %row in m, %column in 64) : !qcc.tensor<i32[m, 64]> {
      %acc = qcc.contract (%k in 8) : i32 {
        %l = qcc.read %x[%row, %k] : i8
        %r = qcc.read %w[%k, %column] : i8
        qcc.yield %l, %r
      }
      qcc.write %acc to 0 [%row, %column]
    }
    func.return %y : !qcc.tensor<i32[m, 64]>
  }
}
// CHECK: %row_sums = qcc.map "kernel0_row_sums" role "row_sums" serves "kernel0" (%batch in 1, %row in m, %column in 1)
// CHECK:   qcc.literal 128 : i32
// CHECK: qcc.map "kernel0"
// CHECK:   atom "vpdpbusd.512.swapped"
// CHECK:     qcc.xor
// CHECK:     qcc.bitcast {{.*}} : ui8
// CHECK:   qcc.read %row_sums[0, %row_1, 0]
// CHECK:   qcc.sub

// -----

// This one takes 16-bit operands.
builtin.module attributes {qcc.stage = "collapse", qcc.target = "avx2"} {
  func.func @f(%x: !qcc.tensor<i8[m, 8]>, %w: !qcc.tensor<i8[8, 64]>) -> !qcc.tensor<i32[m, 64]> {
    %y = qcc.map "kernel0" (%batch in 1, %row in m, %column in 64) : !qcc.tensor<i32[m, 64]> {
      %acc = qcc.contract (%k in 8) : i32 {
        %l = qcc.read %x[%row, %k] : i8
        %r = qcc.read %w[%k, %column] : i8
        qcc.yield %l, %r
      }
      qcc.write %acc to 0 [%row, %column]
    }
    func.return %y : !qcc.tensor<i32[m, 64]>
  }
}
// CHECK:     atom "vpmaddwd.256"
// CHECK:       qcc.cast %l : i16
// CHECK:       qcc.cast %r : i16
// CHECK-NOT: qcc.sub
