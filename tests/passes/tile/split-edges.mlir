// Inside, no limit is left. At the edge, it is the constant remainder.
builtin.module attributes {qcc.stage = "tile", qcc.target = "avx2"} {
  func.func @f(%x: !tile.buffer<f32[100]>, %out: !tile.buffer<f32[100]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0" (%task in 7) {
      tile.guarded nonempty {
        %v = tile.load %x[16*%task + d1] inside [99 - 16*%task - d1] : !tile.tile<1x16xf32, UB>
        tile.store %v to %out[16*%task + d1] inside [99 - 16*%task - d1]
      }
    }
    func.return
  }
}
// CHECK:      vec.test [84 - 16*%task]
// CHECK-NEXT: scf.if
// CHECK-NEXT:   tile.load %x[16*%task + d1] : !tile
// CHECK:      } else {
// CHECK-NEXT:   tile.load %x[16*%task + d1] inside [3 - d1]
