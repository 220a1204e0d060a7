// A read needs a barrier after the wait, and so does a write to the slot that was read. A write
// to the other slot does not.
builtin.module attributes {qcc.stage = "place-buffers", qcc.target = "sm_80"} {
  func.func @f(%x: !tile.buffer<i8[16, 32]>, %out: !tile.buffer<i8[16, 32]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0" (%task in 1) threads 32 {
      %ring = vec.place [0] : !tile.buffer<i8[2, 16, 32], L1>
      tile.copy %x[d0, d1] to %ring[0, d0, d1] as !tile.tile<16x32xi8, L1>
      vec.commit
      vec.wait pending 0
      %v = tile.load %ring[0, d0, d1] : !tile.tile<16x32xi8, UB>
      tile.store %v to %ring[1, d0, d1]
      tile.store %v to %ring[0, d0, d1]
      tile.store %v to %out[d0, d1]
    }
    func.return
  }
}
// CHECK:      vec.wait
// CHECK-NEXT: vec.barrier
// CHECK-NEXT: tile.load
// CHECK-NEXT: tile.store %v to %ring[1,
// CHECK-NEXT: vec.barrier
// CHECK-NEXT: tile.store %v to %ring[0,
// CHECK-NEXT: tile.store %v to %out
