// A constant in which every pair could saturate is left whole.
builtin.module attributes {qcc.format = 1 : i64, qcc.target = "avx2"} {
  func.func @f(%x: !qcc.tensor<ui8[m, 128]>) -> !qcc.tensor<i32[m, 128]> {
    %large = qcc.constant [100] : !qcc.tensor<i8[]>
    %w = qcc.broadcast %large : !qcc.tensor<i8[128, 128]>
    %y = qcc.matmul %x, %w : !qcc.tensor<i32[m, 128]>
    func.return %y : !qcc.tensor<i32[m, 128]>
  }
}
// CHECK: qcc.matmul %x, %w

// -----

// One pair of rows could, so K grows by a run of the remainder.
builtin.module attributes {qcc.format = 1 : i64, qcc.target = "avx2"} {
  func.func @f(%x: !qcc.tensor<ui8[m, 128]>) -> !qcc.tensor<i32[m, 128]> {
    %runs = qcc.constant [1, 0, 0, 0, 0, 0, 0, 0] : !qcc.tensor<i8[8, 1, 1]>
    %rows = qcc.constant [100, 100, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1] : !qcc.tensor<i8[16, 1]>
    %column = qcc.mul %runs, %rows : !qcc.tensor<i8[8, 16, 1]>
    %flat = qcc.reshape %column : !qcc.tensor<i8[128, 1]>
    %w = qcc.broadcast %flat : !qcc.tensor<i8[128, 128]>
    %y = qcc.matmul %x, %w : !qcc.tensor<i32[m, 128]>
    func.return %y : !qcc.tensor<i32[m, 128]>
  }
}
// CHECK:      %clipped = qcc.constant {{.*}} : !qcc.tensor<i8[144, 128]>
// CHECK-NEXT: %take = qcc.take %x, %places axis 1 clamped : !qcc.tensor<ui8[m, 16]>
// CHECK-NEXT: %concat = qcc.concat %x, %take axis 1
// CHECK-NEXT: qcc.matmul %concat, %clipped
