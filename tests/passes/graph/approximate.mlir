// A product of floats becomes one of scaled 16-bit integers, and the graph asks for nothing more.
builtin.module attributes {qcc.format = 1 : i64, qcc.target = "avx512-vnni", qcc.precision = "high"} {
  func.func @f(%x: !qcc.tensor<f32[m, 256]>, %w: !qcc.tensor<f32[256, 256]>) -> !qcc.tensor<f32[m, 256]> {
    %y = qcc.matmul %x, %w : !qcc.tensor<f32[m, 256]>
    func.return %y : !qcc.tensor<f32[m, 256]>
  }
}
// CHECK-NOT: qcc.precision
// CHECK:     qcc.keep {{.*}} : !qcc.tensor<i16[m, 1, 256]>
// CHECK:     qcc.scaled_matmul {{.*}} scaling "mul mul" : !qcc.tensor<f32[m, 256]>
// CHECK-NOT: qcc.matmul

// -----

// Only the product that is marked changes, and on a GPU it is TF32.
builtin.module attributes {qcc.format = 1 : i64, qcc.target = "sm_80"} {
  func.func @f(%x: !qcc.tensor<f32[m, 64]>, %w: !qcc.tensor<f32[64, 64]>) -> !qcc.tensor<f32[m, 64]> {
    %h = qcc.matmul %x, %w precision "high" : !qcc.tensor<f32[m, 64]>
    %y = qcc.matmul %h, %w : !qcc.tensor<f32[m, 64]>
    func.return %y : !qcc.tensor<f32[m, 64]>
  }
}
// CHECK:      qcc.matmul %x, %w hf32 :
// CHECK-NEXT: qcc.matmul %{{\w+}}, %w :
