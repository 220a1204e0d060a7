// A result becomes an argument, and a tensor between two kernels gets a buffer.
builtin.module attributes {qcc.stage = "fold-constants", qcc.target = "avx2"} {
  func.func @f(%x: !qcc.tensor<f32[m]>) -> !qcc.tensor<f32[m]> {
    %t = qcc.map "kernel0" (%batch in 1, %row in 1, %column in m) : !qcc.tensor<f32[m]> {
      %a = qcc.read %x[%column] : f32
      qcc.write %a to 0 [%column]
    }
    %y = qcc.map "kernel1" (%batch in 1, %row in 1, %column in m) : !qcc.tensor<f32[m]> {
      %b = qcc.read %t[m - %column - 1] : f32
      qcc.write %b to 0 [%column]
    }
    func.return %y : !qcc.tensor<f32[m]>
  }
}
// CHECK:      func.func @f(%x: !tile.buffer<f32[m]>, %out: !tile.buffer<f32[m]>)
// CHECK-NEXT:   %t = tile.alloc : !tile.buffer<f32[m]>
// CHECK-NEXT:   qcc.map "kernel0"
// CHECK:          qcc.store %a to %t[%column]
// CHECK:          qcc.read %t[
// CHECK-NEXT:     qcc.store %b to %out[
// CHECK:        func.return{{$}}
