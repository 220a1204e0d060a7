// float16 is computed in float32, with the fused multiply-add and the casts that AVX2 has.
builtin.module attributes {qcc.stage = "split-edges", qcc.target = "avx2"} {
  func.func @f(%x: !tile.buffer<f16[8]>, %out: !tile.buffer<f16[8]>) attributes {qcc.inputs = ["x"]} {
    tile.parallel "kernel0" (%task in 1) {
      %v = tile.load %x[d1] : !tile.tile<1x8xf16, UB>
      %y = tile.sigmoid %v : !tile.tile<1x8xf16, UB>
      tile.store %y to %out[d1]
    }
    func.return
  }
}
// CHECK:     tile.cast %v : !tile.tile<1x8xf32, UB>
// CHECK:     tile.fma
// CHECK:     tile.div
// CHECK:     %y = tile.cast {{.*}}f16
// CHECK-NOT: sigmoid
