// Rows are contiguous runs, a missing d1 is a broadcast, and limits become counts.
builtin.module attributes {qcc.stage = "place-buffers", qcc.target = "avx2"} {
  func.func @f(%x: !tile.buffer<f32[m]>, %out: !tile.buffer<f32[m, 6]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0" (%task in 1) {
      %v = tile.load %x[d0] inside [m - d0 - 1] : !tile.tile<2x8xf32, UB, element[d1:8] register[d0:2]>
      tile.store %v to %out[d0, d1] inside [m - d0 - 1, 5 - d1]
    }
    func.return
  }
}
// CHECK:      vec.load %x[0] : vector<1xf32>
// CHECK-NEXT: vec.load %x[min(1, m - 1)] : vector<1xf32>
// CHECK-NEXT: vec.shuffle %v [0, 0, 0, 0, 0, 0, 0, 0] : vector<8xf32>
// CHECK:      vec.store {{.*}} to %out[0] first [min(8*m, 6)]
// CHECK-NEXT: vec.store {{.*}} to %out[6] first [min(8*m - 8, 6)]
