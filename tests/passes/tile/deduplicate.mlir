// The first two kernels differ only in their buffers. The third reads a buffer in place of a constant.
builtin.module attributes {qcc.stage = "bufferize", qcc.target = "avx2"} {
  func.func @f(%x: !tile.buffer<f32[2]>, %p: !tile.buffer<f32[2]>, %q: !tile.buffer<f32[2]>, %r: !tile.buffer<f32[2]>) attributes {qcc.inputs = ["x"]} {
    %v = qcc.constant [1.0, 2.0] : !tile.buffer<f32[2]>
    %w = qcc.constant [3.0, 4.0] : !tile.buffer<f32[2]>
    qcc.map "kernel0" (%batch in 1, %row in 1, %column in 2) {
      %a = qcc.read %v[%column] : f32
      qcc.store %a to %p[%column]
    }
    qcc.map "kernel1" (%batch in 1, %row in 1, %column in 2) {
      %a = qcc.read %w[%column] : f32
      qcc.store %a to %q[%column]
    }
    qcc.map "kernel2" (%batch in 1, %row in 1, %column in 2) {
      %a = qcc.read %x[%column] : f32
      qcc.store %a to %r[%column]
    }
    func.return
  }
}
// CHECK:      tile.call "kernel0_routine" %v, %p
// CHECK-NEXT: tile.call "kernel0_routine" %w, %q
// CHECK-NEXT: qcc.map "kernel2"
// CHECK:      func.func private @kernel0_routine({{.*}}) attributes {qcc.constants = [0 : i64]}
// CHECK-NEXT:   qcc.map "kernel0"
// CHECK-NOT:  qcc.map
