// Seven equal layers become one function. The number that they share stays in it.
func.func @f(%x: !qcc.tensor<f32[m, 2]>) -> !qcc.tensor<f32[m, 2]> {
  %two = qcc.constant [2.0] : !qcc.tensor<f32[]>
  %w0 = qcc.constant [1.0, 2.0, 3.0, 0.0] : !qcc.tensor<f32[2, 2]>
  %p0 = qcc.matmul %x, %w0 : !qcc.tensor<f32[m, 2]>
  %y0 = qcc.mul %p0, %two : !qcc.tensor<f32[m, 2]>
  %w1 = qcc.constant [1.0, 2.0, 3.0, 1.0] : !qcc.tensor<f32[2, 2]>
  %p1 = qcc.matmul %y0, %w1 : !qcc.tensor<f32[m, 2]>
  %y1 = qcc.mul %p1, %two : !qcc.tensor<f32[m, 2]>
  %w2 = qcc.constant [1.0, 2.0, 3.0, 2.0] : !qcc.tensor<f32[2, 2]>
  %p2 = qcc.matmul %y1, %w2 : !qcc.tensor<f32[m, 2]>
  %y2 = qcc.mul %p2, %two : !qcc.tensor<f32[m, 2]>
  %w3 = qcc.constant [1.0, 2.0, 3.0, 3.0] : !qcc.tensor<f32[2, 2]>
  %p3 = qcc.matmul %y2, %w3 : !qcc.tensor<f32[m, 2]>
  %y3 = qcc.mul %p3, %two : !qcc.tensor<f32[m, 2]>
  %w4 = qcc.constant [1.0, 2.0, 3.0, 4.0] : !qcc.tensor<f32[2, 2]>
  %p4 = qcc.matmul %y3, %w4 : !qcc.tensor<f32[m, 2]>
  %y4 = qcc.mul %p4, %two : !qcc.tensor<f32[m, 2]>
  %w5 = qcc.constant [1.0, 2.0, 3.0, 5.0] : !qcc.tensor<f32[2, 2]>
  %p5 = qcc.matmul %y4, %w5 : !qcc.tensor<f32[m, 2]>
  %y5 = qcc.mul %p5, %two : !qcc.tensor<f32[m, 2]>
  %w6 = qcc.constant [1.0, 2.0, 3.0, 6.0] : !qcc.tensor<f32[2, 2]>
  %p6 = qcc.matmul %y5, %w6 : !qcc.tensor<f32[m, 2]>
  %y6 = qcc.mul %p6, %two : !qcc.tensor<f32[m, 2]>
  func.return %y6 : !qcc.tensor<f32[m, 2]>
}
// CHECK:      %y0 = qcc.call "layer0" %x, %w0 :
// CHECK-NEXT: %y1 = qcc.call "layer0" %y0, %w1 :
// CHECK:      func.return %y6
// CHECK:      func.func private @layer0({{.*}}qcc.constants = [1 : i64]
// CHECK-NEXT:   %two = qcc.constant [2.0]
// CHECK-NEXT:   %p0 = qcc.matmul %x, %w0
// CHECK-NEXT:   %y0 = qcc.mul %p0, %two
// CHECK-NEXT:   func.return %y0
