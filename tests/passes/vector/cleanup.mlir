// A load sinks to its first use, but never past a store to its buffer. Dead code goes.
builtin.module attributes {qcc.stage = "vectorize", qcc.target = "avx2"} {
  func.func @f(%x: !tile.buffer<f32[24]>, %out: !tile.buffer<f32[16]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0" (%task in 1) {
      %a = vec.load %x[0] : vector<8xf32>
      %b = vec.load %x[8] : vector<8xf32>
      %c = vec.load %out[0] : vector<8xf32>
      %dead = vec.neg %c : vector<8xf32>
      %n = vec.neg %a : vector<8xf32>
      %s = vec.add %n, %b : vector<8xf32>
      vec.store %s to %out[0]
      vec.store %c to %out[8]
    }
    func.return
  }
}
// CHECK:      %a =
// CHECK-NEXT: %n =
// CHECK-NEXT: %b =
// CHECK-NEXT: %s =
// CHECK-NEXT: %c =
// CHECK-NEXT: vec.store %s

// -----

// Stores to different buffers are interleaved. Under register pressure, vectors go one at a time.
builtin.module attributes {qcc.stage = "vectorize", qcc.target = "avx2"} {
  func.func @f(%x: !tile.buffer<f32[16]>, %y: !tile.buffer<f32[40]>, %z: !tile.buffer<f32[16]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0" (%task in 1) {
      %a = vec.load %x[0] : vector<8xf32>
      %b = vec.load %x[8] : vector<8xf32>
      %c = vec.neg %a : vector<8xf32>
      %d = vec.neg %b : vector<8xf32>
      vec.store %a to %y[0]
      vec.store %b to %y[8]
      vec.store %b to %y[16]
      vec.store %b to %y[24]
      vec.store %b to %y[32]
      vec.store %c to %z[0]
      vec.store %d to %z[8]
    }
    func.return
  }
}
// CHECK:      vec.store %a to %y[0]
// CHECK-NEXT: %c =
// CHECK-NEXT: vec.store %c to %z[0]
// CHECK-NEXT: %b =

// -----

// A store that depends on no mma is hoisted among the mma ops, and shares their loads. One whose
// buffer is also read stays behind.
builtin.module attributes {qcc.stage = "vectorize", qcc.target = "avx2"} {
  func.func @f(%x: !tile.buffer<f32[24]>, %y: !tile.buffer<f32[8]>, %z: !tile.buffer<f32[8]>, %w: !tile.buffer<f32[8]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0" (%task in 1) {
      %a = vec.load %x[0] : vector<8xf32>
      %b = vec.load %x[8] : vector<8xf32>
      %old = vec.load %w[0] : vector<8xf32>
      %first = vec.mma %a, %a, %a atom "fma.f32" : vector<8xf32>
      %second = vec.mma %b, %b, %first atom "fma.f32" : vector<8xf32>
      %third = vec.mma %old, %old, %second atom "fma.f32" : vector<8xf32>
      %again = vec.load %x[8] : vector<8xf32>
      %side = vec.neg %again : vector<8xf32>
      vec.store %third to %y[0]
      vec.store %side to %z[0]
      vec.store %a to %w[0]
    }
    func.return
  }
}
// CHECK:      %first =
// CHECK-NEXT: %b =
// CHECK-NEXT: %side = vec.neg %b
// CHECK-NEXT: vec.store %side
// CHECK-NEXT: %second =
// CHECK:      %third =
// CHECK:      vec.store %a to %w
