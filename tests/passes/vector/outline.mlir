// Two kernels that differ only in their buffers become one function.
builtin.module attributes {qcc.stage = "cleanup", qcc.target = "avx2"} {
  func.func @f(%x: !tile.buffer<f32[8]>, %out: !tile.buffer<f32[8]>) attributes {qcc.inputs = ["x"]} {
    %t = vec.place [0] : !tile.buffer<f32[8]>
    tile.parallel "to_t" (%task in 2) {
      %v = vec.load %x[4*%task] : vector<4xf32>
      vec.store %v to %t[4*%task]
    }
    tile.parallel "to_out" (%task in 2) {
      %v = vec.load %t[4*%task] : vector<4xf32>
      vec.store %v to %out[4*%task]
    }
    func.return
  }
}
// CHECK:      vec.launch "to_t" %x, %t tasks [2]
// CHECK-NEXT: vec.launch "to_t" %t, %out tasks [2]
// CHECK:      func.func private @to_t(%task: index,
// CHECK-NOT:  func.func
